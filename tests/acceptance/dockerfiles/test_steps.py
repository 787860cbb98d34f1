"""What a build does with secrets, caches, the network and ONBUILD, which no other builder can vouch for."""

import base64
import json
import os
import time

import pytest

from tests.support.buildah import base_image
from tests.support.builds import files_of
from tests.support.dockerfile_cases import BASE, DOWNLOAD, SECRET
from tests.support.oci import Registry, tool
from tests.support.templates import SHAPE, built, image_of, template


def contents(cluster, name):
    return {path: content for path, (_, content) in files_of(image_of(cluster, name)[0]).items()}


def test_a_secret_is_in_no_layer_log_or_recipe_and_its_value_in_no_key(cluster, fleet, tmp_path):
    fleet.set_secret("CHANGING", "the-first-value")
    text = f"""FROM {BASE}
USER app
RUN --mount=type=secret,id=CHANGING,target=/root/.npmrc,required \\
    --mount=type=secret,id=CHANGING,target=/home/app/.netrc,uid=1000 \\
    --mount=type=secret,id=CHANGING,env=TOKEN <<EOF
#!/bin/sh -e
cat /home/app/.netrc; echo " $TOKEN $CHANGING."; wc -c < /home/app/.netrc > /tmp/size
EOF
"""
    flags = "--secret=CHANGING", "--build-arg=https_proxy=http://user:password@proxy.test"
    assert b"*** *** .\n" in built(cluster, "secret", tmp_path, text, *flags).stderr
    files = contents(cluster, "secret")
    assert (files["tmp/size"], {"home", "root/.npmrc", "run/secrets"} & files.keys()) == (b"15\n", set())
    assert b"the-first-value" not in image_of(cluster, "secret")[0].read_bytes()
    shown = template(cluster, "show", "secret", "--json").stdout
    assert (b"the-first-value" in shown, b"password" in shown) == (False, False)

    without = built(cluster, "secret", tmp_path, text, check=False)
    assert b"line 3, RUN: no secret was given for the id CHANGING" in without.stderr
    fleet.set_secret("CHANGING", "another-value")
    assert b"cached" in built(cluster, "secret", tmp_path, text, flags[0]).stderr


@pytest.mark.full
@pytest.mark.parametrize("place", ["/kept", "/cache/kept"])
def test_a_step_that_leaves_a_secret_in_a_file_fails(cluster, tmp_path, place):
    mounts = "--mount=type=secret,id=STORED,env=T --mount=type=cache,target=/cache"
    text = f"FROM {BASE}\nRUN {mounts} echo token=$T > {place}"
    done = built(cluster, "leaky", tmp_path, text, "--secret=STORED", check=False)
    assert (done.returncode, b"it left the value of the secret STORED in a file" in done.stderr) == (1, True)


@pytest.mark.full
def test_a_cache_mount_lasts_from_build_to_build_within_its_tenant(cluster, tmp_path):
    text = """FROM base
ARG N
RUN --mount=type=cache,target=/c,uid=7,mode=700 rm -f /c/gone-*; touch /c/$N /c/gone-$N; \\
    echo in the cache: $(stat -c '%u %a' /c) $(ls /c)
"""

    def seen(number, *flags, **options):
        log = built(cluster, "caching", tmp_path, text, f"--build-arg=N={number}", *flags, **options).stderr
        return next(line for line in log.decode().splitlines() if line.startswith("in the cache"))[14:]

    assert [seen(1), seen(2)] == ["7 700 1 gone-1", "7 700 1 2 gone-2"]
    assert "c" not in contents(cluster, "caching")
    assert seen(3, token=cluster.add_tenant("other")) == "7 700 3 gone-3"
    assert seen(4, "--no-cache") == "7 700 4 gone-4"


@pytest.mark.full
def test_what_a_cached_step_made_is_not_older_than_sources_that_are_copied_again(cluster, fleet, tmp_path):
    text = f"FROM {BASE}\nCOPY main.c /\nRUN cp main.c main.o\nCOPY main.c /\n"
    (source := tmp_path / "main.c").touch()
    built(cluster, "made", tmp_path, text)
    os.utime(source, (later := time.time() + 60, later))
    assert b"cached" in built(cluster, "made", tmp_path, text).stderr
    assert fleet.run("[ ! /main.c -nt /main.o ]", template="made", **SHAPE).exit_code == 0


@pytest.mark.full
def test_a_step_may_give_up_its_network_and_ask_for_privileges(cluster, site, tmp_path):
    get = f"wget -qO- http://a.test:{site.port}/file.txt || echo offline"
    text = f"""FROM {BASE}
RUN --network=none ({get}; ls /sys/class/net) > /without
RUN --security=insecure --device=example.test/gpu=0 mount -t tmpfs none /opt && ({get}) > /with
"""
    built(cluster, "offline", tmp_path, text, f"--allow=a.test:{site.port}")
    files = contents(cluster, "offline")
    assert (files["without"], files["with"]) == (b"offline\nlo\n", DOWNLOAD)


@pytest.mark.full
def test_add_fetches_through_the_gateway_and_only_what_the_build_may_reach(cluster, secure_site, tmp_path):
    web, allow = f"https://a.test:{secure_site.port}", f"--allow=a.test:{secure_site.port}"
    text = f"FROM {BASE}\nADD --unpack {web}/t.tgz /unpacked\nADD {web}/file.txt /opt/\n"
    secure_site.requests.clear()
    denied = built(cluster, "fetched", tmp_path, text, "--allow=b.test", check=False)
    advice = f"the build may not reach a.test; pass --allow a.test:{secure_site.port},".encode()
    assert (advice in denied.stderr, secure_site.requests) == (True, []), denied.stderr

    built(cluster, "fetched", tmp_path, text, allow, "--secret=HTTP_AUTH_TOKEN_a.test=STORED")
    files = files_of(image_of(cluster, "fetched")[0])
    assert files["unpacked/top/inside"][1] == b"packed"
    assert (files["opt/file.txt"][0].mode, files["opt/file.txt"][0].mtime) == (0o100600, 10**18)
    assert secure_site.requests[-1] == ("/file.txt", f"Bearer {SECRET}")

    text = f"FROM {BASE}\nADD --checksum=sha256:{'0' * 64} {web}/file.txt /\n"
    wrong = built(cluster, "fetched", tmp_path, text, allow, check=False)
    assert b"line 2, ADD: the file's checksum is sha256:" in wrong.stderr


@pytest.mark.full
def test_add_clones_a_repository(cluster, repositories, secure_site, tmp_path):
    url, allow = f"https://a.test:{secure_site.port}/repository.git", f"--allow=a.test:{secure_site.port}"
    first = tool("git", "-C", repositories / "repository.git", "rev-parse", "HEAD~").strip()
    text = f"""FROM {BASE}
ADD {url} /newest
ADD --keep-git-dir --checksum={first} {url.replace("//", "//me:pass%40word@")}?tag=v1 /tagged
ADD {url}#{first}:docs /by-commit
"""
    built(cluster, "cloned", tmp_path, text, allow)
    files = contents(cluster, "cloned")
    assert [files[path] for path in ("newest/docs/page", "tagged/docs/page", "by-commit/page")] == [
        b"2",
        b"1",
        b"1",
    ]
    assert (files["tagged/.git/HEAD"].decode().strip(), "newest/.git" in files) == (first, False)
    assert "tagged/.git/refs/tags/v1" in files
    assert f"url = {url}\n".encode() in files["tagged/.git/config"]
    assert "Basic " + base64.b64encode(b"me:pass@word").decode() in {sent for _, sent in secure_site.requests}
    wrong = built(
        cluster, "cloned", tmp_path, f"FROM {BASE}\nADD --checksum={first} {url} /", allow, check=False
    )
    assert f", not {first}".encode() in wrong.stderr


@pytest.mark.full
def test_onbuild_is_kept_by_an_import_and_run_by_builds_on_it_or_on_the_image(cluster, layout, tmp_path):
    triggers = ["COPY data /app/", "COPY --from=base /etc/group /app/", "RUN cp /app/data /app/ran"]
    (parent := tmp_path / "parent").mkdir()
    image = base_image(parent / "layout")
    configuration = json.loads(tool("skopeo", "inspect", "--config", "--raw", f"oci:{image.name}"))
    configuration["config"] |= {"OnBuild": triggers, "Healthcheck": {"Test": ["CMD", "x"], "Interval": 10**9}}
    image.replace_configuration(configuration)
    template(cluster, "import", "parent", image.folder)
    config = image_of(cluster, "parent")[1]
    assert (config["onbuild"], config["healthcheck"]["interval"]) == (triggers, 1)

    (child := tmp_path / "child").mkdir()
    with Registry(tmp_path / "registry") as registry:
        for base in ("parent", registry.push(image, "parent:1")):
            (child / "data").write_text(base)
            built(cluster, "child", child, f"FROM {base}")
            files = contents(cluster, "child")
            assert (files["app/ran"], b"nogroup" in files["app/group"]) == (base.encode(), True)
            assert image_of(cluster, "child")[1]["onbuild"] == []


def test_three_things_that_cannot_be_done_are_reported_at_once_by_a_check_a_build_and_the_api(
    cluster, tmp_path
):
    text = """FROM --platform=linux/arm64 base
RUN --mount=type=ssh,required git pull
COPY absent /
RUN --device=example.test/gpu=0,required train
"""
    before = cluster.call("GET", "/v1/jobs")["jobs"]
    check = built(cluster, "impossible", tmp_path, text, "--check", "--json", check=False)
    report = json.loads(check.stdout)
    assert (check.returncode, [each["line"] for each in report["refusals"]]) == (125, [1, 2, 4])
    assert [each["line"] for each in report["missing_files"]] == [3]
    refused = built(cluster, "impossible", tmp_path, text, check=False).stderr.decode()
    assert all(f"line {number}, " in refused for number in (1, 2, 3, 4)), refused
    with cluster.servers[0].http(cluster.token) as http:
        answer = http.post("/v1/templates/impossible/builds", json={"recipe": {"dockerfile": text}})
    assert (answer.status_code, [f"line {n}, " in answer.text for n in (1, 2, 4)]) == (422, [True] * 3)
    assert len(cluster.call("GET", "/v1/jobs")["jobs"]) == len(before)
