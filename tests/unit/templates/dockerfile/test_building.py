"""Builds with no VM: a RUN here changes nothing, or what the test says."""

import gzip
import os
import stat
import tarfile
import time

import pytest

from sandfleet import InvalidRequest
from sandfleet_templates.dockerfile import BaseImage
from sandfleet_templates.models import Startup
from sandfleet_templates.oci import ImageConfig
from sandfleet_templates.rootfs import ImageBuilder
from tests.support.builds import build_without_vm
from tests.support.tars import assert_sound, file, folder, link, tar

ACL = bytes.fromhex(
    "0200000001000600ffffffff020004000700000004000400ffffffff10000400ffffffff20000000ffffffff"
)
ODD = [
    file("etc/passwd", b"app:x:70000:71:::\n"),
    file("etc/group", b"staff:x:50:\n"),
    folder("usr/bin"),
    link("bin", "usr/bin"),
    link("long", "x" * 200),
    file("big", os.urandom(1 << 20) * 3, uid=70000, gid=7, mode=0o4755, mtime=2**32 + 5),
    link("hard", "big", tarfile.LNKTYPE),
    file("marked", pax_headers={"SCHILY.xattr.user.a": "b" * 500}),
    file(
        "guarded", pax_headers={"SCHILY.xattr.system.posix_acl_access": ACL.decode(errors="surrogateescape")}
    ),
    file("null", type=tarfile.CHRTYPE, devmajor=300, devminor=70000),
    file("tty", type=tarfile.CHRTYPE, devmajor=5, devminor=1),
    *(file(f"many/{number:0100}") for number in range(300)),
]


@pytest.fixture
def make(tmp_path):
    with ImageBuilder(tmp_path / "base") as builder:
        builder.add_tar(tar(*ODD))
        builder.finish()

    def make(text, context=(), changes=(), onbuild=(), **options):
        config = ImageConfig(env={"OLD": "1"}, cmd=("old",), onbuild=onbuild)
        bases = {"odd": BaseImage(tmp_path / "base", "digest", config, Startup())}
        (packed := tmp_path / "context").write_bytes(tar(*context).getvalue())
        return build_without_vm(tmp_path, text, bases, packed, tar(*changes).getvalue(), **options)

    return make


def commands(built):
    return [run.action.argv[-1] for run in built.runs]


def test_an_image_that_is_read_and_written_again_keeps_all_that_it_had(make):
    def facts(built):
        kept = ("mode", "uid", "gid", "mtime", "size", "target", "xattrs")
        return {
            path: [getattr(node, name) for name in kept]
            for path, node in built.nodes.items()
            if path != "new"
        }

    before, after = make("FROM odd"), make("FROM odd\nWORKDIR /new")
    assert_sound(after.image.path)
    assert (facts(after), after.read("big")) == (facts(before), ODD[5][1])
    big = after.nodes["big"]
    assert (big.uid, big.mode, big.mtime, big is after.nodes["hard"]) == (
        70000,
        0o104755,
        (2**32 + 5) * 10**9,
        True,
    )
    assert [after.nodes[name].start for name in ("null", "tty")] == [300 << 20 | 70000, 5 << 20 | 1]
    assert after.nodes["guarded"].xattrs == ((b"system.posix_acl_access", ACL),)
    assert (after.nodes["marked"].xattrs, after.nodes["long"].target) == (
        ((b"user.a", b"b" * 500),),
        b"x" * 200,
    )


def test_settings_are_recorded_and_reach_run(make):
    text = """\ufeff# syntax=anything
        ARG BASE=odd UNSEEN=1
        from ${BASE} as Only
        ARG V=default W
        ENV A="x y" B=$OLD-${V}${UNSEEN:-!} \\
            # a comment inside
            C='$OLD'
        ENV SPACED a  b
        WORKDIR /app
        WORKDIR sub
        USER app
        SHELL ["/bin/bash", "-ec"]
        RUN echo $A
        RUN ["echo", "$A"]
        LABEL "a b"=c
        EXPOSE 80 53/UDP
        ENTRYPOINT serve
    """
    built = make(text.replace("\n", "\r\n"), args={"V": "given"})
    env = {"OLD": "1", "A": "x y", "B": "1-given!", "C": "$OLD", "SPACED": "a  b"}
    config, (first, second) = built.image.config, (run.action for run in built.runs)
    assert config.env == {"PATH": config.env["PATH"], **env}
    assert (config.labels, config.ports) == ({"a b": "c"}, ("53/udp", "80/tcp"))
    assert (config.entrypoint, config.cmd) == (("/bin/bash", "-ec", "serve"), ())
    assert (first.argv, second.argv) == (["/bin/bash", "-ec", "echo $A"], ["echo", "$A"])
    assert (first.cwd, first.user, first.env) == ("/app/sub", "app", {**config.env, "V": "given"})


def test_here_documents_are_scripts_input_or_files(make):
    text = """FROM odd
RUN <<EOF
# kept

echo "a"
EOF
RUN <<-END
\t#!/usr/bin/python3
\tEND
RUN cat <<'A' > x && echo "<<NOT" $((1 << 2))
$OLD
A
COPY <<one <<"two" /notes/
"$OLD" \\$OLD
one
$OLD
two
"""
    built = make(text)
    assert commands(built) == [
        '# kept\n\necho "a"\n',
        "/dev/pipes/END",
        """cat <<'A' > x && echo "<<NOT" $((1 << 2))\n$OLD\nA""",
    ]
    assert built.runs[1].action.script == "#!/usr/bin/python3\n"
    assert (built.read("notes/one"), built.read("notes/two")) == (b'"1" $OLD\n', b"$OLD\n")


def test_copy_and_add_follow_dockers_rules(make):
    packed = gzip.compress(tar(file("inside", b"1")).getvalue())
    context = [
        file("a.txt", b"a"),
        file("b.txt", b"b"),
        file("src/bin/tool", b"t", mode=0o755),
        file("t.tgz", packed),
    ]
    context += [link("escape", "../../../etc/passwd"), file("a b", b"spaced")]
    text = """FROM odd
        COPY --chown=app:staff *.txt none* /texts/
        COPY --chmod=600 a.txt /renamed
        COPY src /
        COPY ["a b", "/usr"]
        COPY escape t.tgz /plain/
        ADD t.tgz /unpacked
    """
    built = make(text, context)
    assert [(built.nodes[path].uid, built.nodes[path].gid) for path in ("texts", "texts/b.txt")] == [
        (70000, 50)
    ] * 2
    assert (built.read("renamed"), stat.S_IMODE(built.nodes["renamed"].mode)) == (b"a", 0o600)
    assert (built.nodes["bin"].target, built.read("usr/bin/tool")) == (b"usr/bin", b"t")
    assert (built.read("usr/a b"), built.read("plain/t.tgz"), built.read("unpacked/inside")) == (
        b"spaced",
        packed,
        b"1",
    )
    assert built.nodes["plain/escape"].target == b"../../../etc/passwd", (
        "a link is never followed on the host"
    )


def test_only_the_stages_that_the_target_needs_are_built_and_copied_from(make):
    text = """FROM odd AS tools
        RUN make
        FROM missing AS unused
        RUN never
        FROM scratch AS last
        COPY --from=tools /out /
        COPY --from=0 /big /big
    """
    built = make(text, changes=[file("out/tool", b"made")])
    assert (commands(built), built.nodes.keys()) == (["make"], {"tool", "big"})
    assert (built.read("tool"), built.nodes["big"].uid) == (b"made", 70000)


def test_a_steps_key_follows_what_comes_before_it_and_no_times_or_other_files(make):
    def keys(needs=b"1", app=b"1", mtime=0, last="two"):
        text = f"FROM odd\nCOPY needs /\nRUN one\nCOPY . /\nRUN {last}"
        return [run.key for run in make(text, [file("needs", needs, mtime=mtime), file("app", app)]).runs]

    def same(**change):
        return [one == other for one, other in zip(keys(), keys(**change), strict=True)]

    assert (same(mtime=5), same(needs=b"2")) == ([True, True], [False, False])
    assert same(app=b"2") == same(last="other") == [True, False]


def test_a_steps_key_follows_what_it_mounts_and_not_a_proxy(make):
    def key(mounted=b"1", other=b"1", flag="", **args):
        text = f"FROM odd\nARG DECLARED\nRUN {flag} --mount=source=in,target=/in make"
        return make(text, [file("in/a", mounted), file("other", other)], args=args).runs[0].key

    assert key() == key(other=b"2") == key(HTTP_PROXY="http://proxy.test")
    assert len({key(), key(mounted=b"2"), key(flag="--network=none"), key(DECLARED="1")}) == 4


@pytest.mark.parametrize(
    "text",
    [
        "FROM odd\nCOPY main.c /\nRUN make",
        "FROM odd\nCOPY main.c /\nRUN make\nCOPY . /",
        "FROM odd AS a\nCOPY main.c /\nFROM a AS b\nRUN make\nFROM scratch\nCOPY --from=b main.* /",
    ],
)
def test_what_a_cached_step_made_is_not_older_than_its_sources(make, text):
    layers = {}
    for copied in (1000, 3000):
        built = make(text, [file("main.c", b"x", mtime=copied)], [file("main.o", mtime=2000)], layers=layers)
    assert len(layers) == 1
    assert [built.nodes[name].mtime // 10**9 for name in ("main.c", "main.o")] == [1000, 2000]


def test_a_source_that_has_changed_since_is_newer_than_what_a_cached_step_made(make):
    context = [file("main.c", b"x", mtime=1000), file("changed.c", b"y", mtime=3000)]
    built = make("FROM odd\nCOPY main.c /\nRUN make\nCOPY changed.c /main.c", context)
    assert built.nodes["main.c"].mtime == 3000 * 10**9


def test_here_documents_and_made_folders_have_the_present_time(make):
    text = "FROM scratch\nWORKDIR /w/x\nCOPY <<E /h/doc\nE\nCOPY a /c/d/\nADD t.tar /u\nCOPY --link a /l/"
    context = [file("a", mtime=5), file("t.tar", tar(file("implied/a", mtime=5)).getvalue())]
    start = int(time.time())
    made = [node for path, node in make(text, context).nodes.items() if not path.endswith("/a")]
    assert [start <= node.mtime // 10**9 <= time.time() for node in made] == [True] * 9
    assert make(text, context, args={"SOURCE_DATE_EPOCH": "7"}).nodes["w/x"].mtime == 7 * 10**9


def test_a_target_is_reached_through_links_unless_the_copy_is_a_layer_of_its_own(make):
    context, changes = [file("a", b"a")], [link("pointer", "/not/yet")]
    built = make("FROM odd\nRUN x\nCOPY a /pointer\nCOPY a /bin/", context, changes)
    assert (built.read("not/yet"), built.read("usr/bin/a"), built.nodes["bin"].target) == (
        b"a",
        b"a",
        b"usr/bin",
    )
    linked = make("FROM odd\nCOPY --link a /bin/", context)
    assert (linked.read("bin/a"), "usr/bin/a" in linked.nodes) == (b"a", False)


def test_the_last_of_several_files_wins_and_a_match_may_be_excluded(make):
    context = [file("home.md", b"1"), file("home.txt", b"2")]
    built = make("FROM scratch\nCOPY hom* /one\nCOPY --exclude=*.txt hom* /some/", context)
    assert (built.read("one"), built.nodes.keys()) == (b"2", {"one", "some", "some/home.md"})


def test_an_archive_is_known_by_its_content_and_leaves_its_folder_as_it_is(make):
    packed = tar(folder(".", mode=0o700, uid=5), file("inside")).getvalue()
    built = make("FROM odd\nADD data /usr\nADD --unpack=false data /kept", [file("data", packed)])
    assert ("usr/inside" in built.nodes, built.read("kept")) == (True, packed)
    assert (built.nodes["usr"].mode, built.nodes["usr"].uid) == (0o40755, 0)


@pytest.mark.parametrize(
    ("owner", "ids", "warning"),
    [
        ("app:app", (70000, 71), "/etc/group has no 'app', so the id is 71"),
        ("5:absent", (5, 5), "/etc/group has no 'absent', so the id is 5"),
        ("absent:staff", (0, 50), "/etc/passwd has no 'absent', so the id is 0"),
    ],
)
def test_an_owner_that_the_image_lacks_is_passed_over_with_a_warning(make, owner, ids, warning):
    built = make(f"FROM odd\nCOPY --chown={owner} a /\nUSER {owner}\nWORKDIR /w", [file("a")])
    assert [(built.nodes[path].uid, built.nodes[path].gid) for path in "aw"] == [ids] * 2
    assert [line for line in built.log if " has no " in line] == [f"line 2, COPY: the image's {warning}"]


def test_a_bases_onbuild_runs_first_and_is_not_handed_on(make):
    triggers = ("COPY a /", "RUN <<E\nfrom $OLD\nE")
    built = make("FROM odd\nRUN own", [file("a")], onbuild=triggers)
    assert (commands(built), "a" in built.nodes, built.image.config.onbuild) == (
        ["from $OLD\n", "own"],
        True,
        (),
    )
    imported = make("FROM odd", onbuild=triggers, keep_onbuild=True)
    assert (imported.runs, imported.image.config.onbuild) == ([], triggers)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("COPY missing /", "line 2, COPY: there is no 'missing'"),
        ("COPY --parents in/missing /", "line 2, COPY: there is no 'in/missing'"),
        ("RUN --mount=source=missing,target=/a x", "line 2, RUN: there is no '/missing' to mount"),
        ("COPY in /", "line 2, COPY: cannot copy a file over the folder 'usr'"),
        ("COPY out /", "line 2, COPY: cannot copy a folder over the file 'big'"),
        ("WORKDIR /big/x", "line 2, WORKDIR: /big is a file"),
        ("EXPOSE $OLD/x", "line 2, EXPOSE: '1/x' is not like 80"),
    ],
)
def test_what_only_the_files_can_show_is_refused_by_name_and_line(make, text, cause):
    with pytest.raises(InvalidRequest) as caught:
        make(f"FROM odd\n{text}", [file("a"), file("in/usr"), file("out/big/x")])
    assert cause in str(caught.value)


def test_patterns_and_directives_that_would_backtrack_for_days_end(make):
    text = "#syntax=a" + " " * 200_000 + "b\nFROM scratch\nCOPY " + "*a" * 20 + "*b /x/\n"
    text += f"COPY --parents {'**/a*/' * 20}b /x/\nENV A={'a' * 200} \nENV B=${{A##{'*a' * 20}*b}}"
    assert make(text, [file("a" * 255), file("aa/" * 60 + "c")]).nodes.keys() == {"x"}
