"""What an approver can read of held work, and who is offered which verdict."""

import gzip
import io
import tarfile

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, confirm, downloaded, rows, state

pytestmark = pytest.mark.full

HOLD_ALL = {"hold": [{"what": ["job", "sandbox", "artifacts"], "reason": "it can deploy"}]}


def tar_of(files, format=tarfile.PAX_FORMAT, **options):
    """Bytes are a file's content, text is a link's target, and a mapping has the fields of a header."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format, **options) as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size, info.mode = len(content), 0o755 if name.endswith(".sh") else 0o644
            elif isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                for field, value in content.items():
                    setattr(info, field, value)
            tar.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return buffer.getvalue()


def with_header(archive, changes):
    """With these bytes, by offset, in its first header."""
    header = bytearray(archive[:512])
    for offset, data in {**changes, 148: b" " * 8}.items():
        header[offset : offset + len(data)] = data
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + archive[512:]


@pytest.fixture
async def submitter(connect):
    return await connect("acme", policy=HOLD_ALL)


@pytest.fixture
async def approver(connect, submitter):
    return await connect("acme", ["approve"])


@pytest.fixture
def open_archives(submitter, approver, visit, page):
    """Show a held job with these archives, and return the part of the page for each."""

    async def open_archives(*archives):
        sources = [await submitter.upload(each) for each in archives]
        inputs = [{"source": each, "path": f"in{n}", "archive": True} for n, each in enumerate(sources)]
        await visit(approver, f"jobs/{await submitter.submit(inputs=inputs)}")
        return [page.locator(".spec > div > .fold").nth(n) for n in range(len(archives))]

    return open_archives


def unfold(page, name):
    return page.locator("summary", has_text=name).last.press("Enter")


async def test_all_that_a_held_job_will_run_can_be_read_as_text(page, visit, submitter, approver):
    archive = tar_of({"deploy.sh": f"curl a.test\n{MARKUP}\u202e".encode(), f"{MARKUP}.so": b"\x7fELF\0"})
    upload = submitter.upload
    job = await submitter.submit(
        command="sh src/deploy.sh",
        env={"NOTE": "one\nTARGET=staging", "TARGET": "production"},
        files={"inline.py": "import os\nprint(os.environ)\n"},
        inputs=[
            {"source": await upload(archive), "path": "src", "archive": True},
            {"source": await upload(b"a single file"), "path": "single", "read_only": True},
        ],
        stdin={"source": await upload(b"typed in")},
        grade={"command": "sh grade.sh", "inputs": [{"source": await upload(b"exit 0"), "path": "grade.sh"}]},
    )
    await visit(approver, f"jobs/{job}")
    await expect(page.locator(".note.warn")).to_contain_text("It can deploy. Read what was submitted")
    await unfold(page, "deploy.sh")
    await expect(page.locator(".spec pre")).to_have_text(
        [
            "import os\nprint(os.environ)",
            f"curl a.test\n{MARKUP}\\u{{202e}}",
            "a single file",
            "typed in",
            "exit 0",
        ]
    )
    await expect(page.locator("[data-key=Environment] li")).to_have_text(
        ['NOTE="one\\nTARGET=staging"', "TARGET=production"]
    )
    await expect(page.locator(".spec [data-key=Command] dd")).to_have_text(
        ["sh src/deploy.sh", "sh grade.sh"]
    )
    await unfold(page, f"{MARKUP}.so")
    await expect(page.get_by_text("It is not text")).to_be_visible()
    await expect(page.locator("main :is(img, script)")).to_have_count(0)
    assert await downloaded(page, "Download src.tar") == ("src.tar", archive)


async def test_a_held_build_shows_its_dockerfile_and_context(page, visit, submitter, approver):
    context = {"source": await submitter.upload(tar_of({"setup.sh": b"make install"}))}
    recipe = {"dockerfile": "FROM base\nCOPY . .\nRUN sh setup.sh", "context": context, "start": "serve"}
    build = await submitter.json("POST", "/v1/templates/app/builds", json={"recipe": recipe})
    await visit(approver, f"jobs/{build['id']}")
    await unfold(page, "setup.sh")
    await expect(page.locator(".spec pre")).to_have_text([recipe["dockerfile"], "make install"])
    await expect(page.locator(".spec [data-key=Start] dd")).to_have_text("serve")


async def test_every_format_of_tar_lists_the_same_entries(open_archives):
    long = "é" * 40 + "/" + "n" * 90
    files = {"run.sh": b"x" * 513, long: b"", "link": "/etc/passwd", "dir": {"type": tarfile.DIRTYPE}}
    formats = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    from_git = tar_of(files, pax_headers={"comment": "a commit"})
    for part in await open_archives(*(tar_of(files, each) for each in formats), from_git):
        await expect(part.locator(".fold > summary, div.entry:not(:has(button)), p.entry")).to_have_text(
            [
                "run.sh513 B, executable",
                f"{long}0 B",
                "linklink to /etc/passwd",
                "dir/folder",
                "4 items in all",
            ]
        )


async def test_an_archive_that_could_be_read_in_two_ways_is_never_shown_as_complete(open_archives):
    plain = tar_of({"a": b"a" * 2000, "b": b"b"})
    hidden, renaming = tar_of({"hidden": b"h"}), tar_of({"a": {"pax_headers": {"path": "notes"}}})[:1024]
    gzip_head = b"\x1f\x8b\x08\x04" + bytes(6) + (len(plain) - 12).to_bytes(2, "little")  # it skips `plain`
    cases = {
        with_header(plain, {0: gzip_head, 257: bytes(8)}) + gzip.compress(hidden)[10:]: "compressed",
        renaming + with_header(tar_of({"dir/": hidden[:1024]}), {156: b"\0"}): "ambiguous",
        gzip.compress(plain): "compressed",
        plain[:1024]: "cut short",
        tar_of({"a": b"a"}, pax_headers={"path": "other"}): "ambiguous",
        tar_of({"dir": {"type": tarfile.DIRTYPE, "size": 512}, "hidden": b""}): "ambiguous",
        tar_of({"a": {"pax_headers": {"GNU.sparse.name": "other"}}}): "sparse",
    }
    parts = await open_archives(*cases)
    for part in parts[5:]:  # only the first are open
        await part.locator("summary").press("Enter")
    for part, why in zip(parts, cases.values(), strict=True):
        await expect(part.get_by_role("alert")).to_contain_text(why)
        await expect(part).not_to_contain_text("in all")


async def test_what_is_too_long_to_show_at_once_says_so(page, open_archives):
    files = {"big": b"line\n" * 220_000, **{f"f{n}": b"" for n in range(520)}, "last": b"the end"}
    [part] = await open_archives(tar_of(files))
    await expect(part).to_contain_text("only the first 500")
    await page.get_by_role("button", name="Show more").click()
    await expect(part).to_contain_text("522 items in all")
    await unfold(page, "last")
    await expect(part.locator("pre")).to_have_text("the end")
    await unfold(page, "big")
    await expect(part).to_contain_text("only its first 512 KiB")


async def test_only_possible_actions_are_offered(page, visit, connect, approver, worker):
    owner, reader = await connect("acme", ["admin"]), await connect("acme", ["read"])
    job, buttons = await owner.submit(artifacts=["out"]), page.get_by_role("main").get_by_role("button")

    async def offers(who, advice, names):
        await visit(who, f"jobs/{job}")
        await expect(page.locator(".note.warn")).to_contain_text(advice)
        await expect(buttons.filter(has_not_text="↓")).to_have_text(names)

    await offers(owner, "another approver must decide", ["Cancel job"])
    await offers(reader, "waits for someone with the role approve", [])
    await expect(page.get_by_text("As submitted")).to_have_count(0)
    await offers(approver, "then approve or reject", ["Approve job", "Reject job"])
    await confirm(page, "Approve job")
    await worker.run(job, artifacts={"out": b"report"})
    await offers(owner, "another approver must decide", [])
    await offers(reader, "waits for someone with the role approve", [])
    await offers(approver, "Look at them", ["Approve artifacts", "Reject artifacts", "Download"])
    await confirm(page, "Approve artifacts")
    await expect(buttons.filter(has_not_text="↓")).to_have_text(["Download"])


async def test_held_artifacts_have_a_filter_and_a_verdict_even_if_there_are_none(
    page, visit, connect, worker
):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "labels": {"data": "customer"}}]})
    approver = await connect("acme", ["approve"])
    held, decided, _unfinished = [
        await api.submit(labels={"data": "customer"}, artifacts=["out"]) for _ in range(3)
    ]
    for job in (held, decided, await api.submit()):
        await worker.run(job)
    await approver.json("POST", f"/v1/jobs/{decided}/approve")
    await visit(approver, "jobs")
    await expect(rows(page).get_by_text("artifacts held")).to_have_count(1)
    await page.get_by_role("link", name="Artifacts held").click()
    await expect(rows(page)).to_have_count(1)
    await page.keyboard.type("j\n")
    await expect(page.get_by_role("heading", level=1)).to_contain_text(held)
    await confirm(page, "Approve artifacts")
    await expect(page.get_by_role("region", name="Artifacts")).to_have_count(0)
    await page.go_back()
    await expect(page.get_by_text("No jobs match")).to_be_visible()


async def test_a_held_change_of_a_sandbox_is_shown_and_decided(page, visit, connect):
    api = await connect("acme", policy={"hold": [{"what": "sandbox", "network": True}]})
    route = "/v1/sandboxes/" + (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    await api.refusal(403, "POST", f"{route}/network", json={"allow": ["api.example.test"]})
    await visit(await connect("acme", ["approve"]), "sandboxes?state=held")
    await rows(page).get_by_text("change held").click()
    await expect(page.get_by_role("region", name="Held change")).to_contain_text("api.example.test")
    await confirm(page, "Approve change")
    await expect(page.get_by_role("region", name="Held change")).to_have_count(0)
    await expect(state(page)).to_have_text("Queued")
    assert (await api.json("GET", route))["held_change"]["verdict"] == "approved"
