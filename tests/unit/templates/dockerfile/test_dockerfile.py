"""Builds with no VM: a RUN here changes nothing, or what the test says."""

import gzip
import os
import stat
import tarfile
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet import InvalidRequest
from sandfleet.models.dockerfile import words
from sandfleet.transfer.build_context import pack_context
from sandfleet_templates.dockerfile import BaseImage, BuildFolder, build, parse
from sandfleet_templates.models import Startup
from sandfleet_templates.oci import ImageConfig
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.nodes import split, walk
from sandfleet_templates.rootfs.trees import head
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
    config = ImageConfig(env={"OLD": "1"}, cmd=("old",))
    with ExitStack() as stack:

        def make(text, context=(), changes=(), **options):
            site, runs = BuildFolder(tmp_path, ImageLimits(), threading.Event(), stack), []
            (packed := site.new_file()).write_bytes(tar(*context).getvalue())
            (layer := site.new_file()).write_bytes(tar(*changes).getvalue())
            bases = {"odd": BaseImage(tmp_path / "base", "digest", config, Startup())}
            steps = build(
                parse(text, **options), site, bases, packed, lambda startup: startup, lambda _: None
            )
            try:
                runs.append(next(steps))
                while True:
                    runs.append(steps.send((layer, "its hash")))
            except StopIteration as end:
                built = end.value
            reader = site.read(built.path)
            nodes = {b"/".join(parts).decode(): node for parts, node in walk(reader.names.root)}

            def read(path):
                return head(reader, reader.names.find(split(path)), 1 << 30)

            return SimpleNamespace(**vars(built), runs=runs, nodes=nodes, read=read)

        yield make


def test_an_image_that_is_read_and_written_again_keeps_all_that_it_had(make):
    def facts(built):
        kept = ("mode", "uid", "gid", "mtime", "size", "target", "xattrs")
        return {
            path: [getattr(node, name) for name in kept]
            for path, node in built.nodes.items()
            if path != "new"
        }

    before, after = make("FROM odd"), make("FROM odd\nWORKDIR /new")
    assert_sound(after.path)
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
    built = make(text.replace("\n", "\r\n"), arguments={"V": "given"})
    env = {"OLD": "1", "A": "x y", "B": "1-given!", "C": "$OLD", "SPACED": "a  b"}
    config, (first, second) = built.config, built.runs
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
    assert [run.argv[-1] for run in built.runs] == [
        '# kept\n\necho "a"\n',
        "/dev/sandfleet-script",
        """cat <<'A' > x && echo "<<NOT" $((1 << 2))\n$OLD\nA\n""",
    ]
    assert built.runs[1].script == b"#!/usr/bin/python3\n"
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
    assert (parse(text).outside, parse(text, target="unused").outside) == (["odd"], ["missing"])
    built = make(text, changes=[file("out/tool", b"made")])
    assert ([run.argv[-1] for run in built.runs], built.nodes.keys()) == (["make"], {"tool", "big"})
    assert (built.read("tool"), built.nodes["big"].uid) == (b"made", 70000)


def test_a_steps_key_follows_what_comes_before_it_and_no_times_or_other_files(make):
    def keys(needs=b"1", app=b"1", mtime=0, last="two"):
        text = f"FROM odd\nCOPY needs /\nRUN one\nCOPY . /\nRUN {last}"
        return [run.key for run in make(text, [file("needs", needs, mtime=mtime), file("app", app)]).runs]

    def same(**change):
        return [one == other for one, other in zip(keys(), keys(**change), strict=True)]

    assert (same(mtime=5), same(needs=b"2")) == ([True, True], [False, False])
    assert same(app=b"2") == same(last="other") == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no FROM"),
        ("RUN x", "line 1, RUN: only ARG"),
        ("FROM odd\n\nHEALTHCHECK NONE", "line 3, HEALTHCHECK: this instruction is not supported"),
        ("FROM odd\nRUN \\\n --mount=type=cache,target=/x y", "line 2, RUN: the flag --mount"),
        ("FROM odd\nADD https://a.test/x /", "line 2, ADD: only local files"),
        ("FROM --platform=linux/arm64 odd", "linux/amd64, not 'linux/arm64'"),
        ('FROM odd\nCMD ["\\ud800"]', "line 2, CMD: it has a NUL character, or half"),
        ("FROM odd\n" * 65, "64 stages"),
        ("FROM $UNSET", "must not be empty"),
        ("FROM odd\nRUN <<EOF\nx", "line 2: the here-document has no line 'EOF'"),
        ("FROM odd\nCOPY --from=0 a b", "earlier stage"),
        ("FROM odd\nCOPY missing /", "line 2, COPY: there is no 'missing'"),
        ("FROM odd\nCOPY a a /file", "line 2, COPY: with several sources"),
        ("FROM odd\nCOPY --chown=nobody a /", "line 2, COPY: the image's /etc/passwd has no 'nobody'"),
        ("FROM odd\nWORKDIR /big/x", "line 2, WORKDIR: /big is a file"),
        ("FROM odd\nENV A=${OLD#x}", "line 2, ENV: a variable must be like"),
        ('FROM odd\nENV A="x', "not closed"),
        ("FROM odd\nENV A=1\n" + "ENV A=$A$A\n" * 40, "KiB"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_wrong_or_not_supported_is_refused_by_name_and_line(make, text, cause):
    with pytest.raises(InvalidRequest) as caught:
        make(text, [file("a")])
    assert cause in str(caught.value)


@given(
    st.lists(st.sampled_from([*"$\\\"'{}:-+?=[]# \n\ta", "<<", "FROM a", "ARG ", "COPY ", "--from="])).map(
        "".join
    )
)
def test_any_text_is_read_or_refused_with_a_message(text):
    with suppress(InvalidRequest):
        assert parse(text).stages
    with suppress(InvalidRequest):
        assert isinstance(words.split(text, {"a": "$a"}), list)


def test_dockerignore_has_wildcards_and_exceptions(tmp_path):
    names = [
        "a.log",
        "keep.log",
        "deep/b.log",
        "deep/c.pyc",
        "node_modules/x",
        "node_modules/kept/y",
        "main.py",
    ]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    rules = "# comment\r\n*.log\r\n!keep.log\r\n**/*.py[co]\r\n"
    rules += "/node_modules/\r\n!node_modules/kept\r\n.docker*\r\n"
    (tmp_path / "in/.dockerignore").write_bytes(b"\xef\xbb\xbf" + rules.encode())
    pack_context(tmp_path / "in", None, tmp_path / "tar")
    with tarfile.open(tmp_path / "tar") as packed:
        found = {member.name for member in packed if member.isfile()}
    assert found == {"keep.log", "deep/b.log", "node_modules/kept/y", "main.py"}


@pytest.mark.parametrize("line", ["cat << EOF > a", "cat<<EOF>a", "cat 3<<'EOF'"])
def test_a_here_document_may_be_written_as_a_shell_takes_it(make, line):
    assert make(f"FROM odd\nRUN {line}\nhi\nEOF\n").runs[0].argv[-1] == f"{line}\nhi\nEOF\n"


def test_patterns_and_directives_that_would_backtrack_for_days_end(make):
    text = "#syntax=a" + " " * 200_000 + "b\nFROM scratch\nCOPY " + "*a" * 20 + "*b /x/"
    assert make(text, [file("a" * 255)]).nodes == {}
