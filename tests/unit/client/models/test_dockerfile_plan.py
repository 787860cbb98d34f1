"""What a Dockerfile means, and what is refused in it, before any image is at hand."""

import os
import shutil
import stat
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet import InvalidRequest
from sandfleet.models.dockerfile.modes import ModeChange
from sandfleet.models.dockerfile.mounts import BindMount, CacheMount, SecretMount, TmpfsMount
from sandfleet.models.dockerfile.plan import examine, parse
from sandfleet.models.dockerfile.remote import GitSource, UrlSource
from sandfleet.models.dockerfile.words import Expander, ExpansionBudget
from sandfleet.models.oci.config import ImageConfig
from sandfleet.models.templates import Recipe


def plan(text, configs=None, **recipe):
    return parse(Recipe(dockerfile=text, **recipe), configs)


def action(line):
    return plan(f"FROM scratch AS first\nFROM scratch\nWORKDIR /w\n{line}").steps[-1].action


def expand(text, **variables):
    return Expander(variables.get, "\\", ExpansionBudget()).word(text)


@pytest.mark.parametrize(
    "platform", ["linux/x86_64", "linux/amd64/v3", "amd64", "$BUILDPLATFORM", '"${TARGETOS}/${TARGETARCH}"']
)
def test_every_spelling_of_our_platform_is_taken(platform):
    assert plan(f"FROM --platform={platform} image").outside == ["image"]


def test_predefined_arguments_are_global_until_a_stage_declares_them():
    text = (
        "FROM scratch AS Last\nENV A=$TARGETSTAGE\nARG TARGETSTAGE BUILDARCH\nENV B=$TARGETSTAGE-$BUILDARCH"
    )
    env = plan(text).config.env
    assert (env["A"], env["B"]) == ("", "last-amd64")
    proxied = plan(text, args={"https_proxy": "http://proxy.test"})
    assert proxied.proxies == dict.fromkeys(("HTTPS_PROXY", "https_proxy"), "http://proxy.test")


def test_an_argument_sees_the_one_before_it_and_wins_over_the_bases_variable_until_the_stage_ends():
    text = "ARG A=1 B=$A\nFROM image AS one\nARG B V=arg\nRUN x\nFROM one\nRUN y"
    built = plan(text, {"image": ImageConfig(env={"V": "env"})})
    runs = [step.action.env for step in built.steps if step.action]
    assert ([(env["B"], env["V"]) for env in runs], built.config.env["V"]) == (
        [("1", "arg"), ("1", "env")],
        "env",
    )


def test_a_line_that_ends_in_two_backslashes_does_not_go_on():
    assert [step.action.argv[-1] for step in plan("FROM a\nRUN one \\\\\nRUN two").steps] == [
        "one \\\\",
        "two",
    ]


def test_a_here_document_keeps_carriage_returns_unless_the_whole_file_ends_its_lines_so():
    text = "FROM scratch\nCOPY <<E /f\none\ntwo\nE\n"
    texts = text.replace("one", "o\rne\r"), text.replace("\n", "\r\n"), text.replace("\n", "\r")
    assert [plan(each).steps[0].action.sources[0].text for each in texts] == [
        "o\rne\r\ntwo\n",
        *["one\ntwo\n"] * 2,
    ]


@pytest.mark.parametrize(
    "line", ["cat << EOF > a", "cat<<EOF>a", "cat 3<<'EOF'", "cat <<\\EOF", 'cat <<E"O"F | wc']
)
def test_a_here_document_may_be_written_as_a_shell_takes_it(line):
    assert action(f"RUN {line}\nhi\nEOF\n").argv[-1] == f"{line}\nhi\nEOF"
    assert plan(f"FROM a\nONBUILD RUN {line}\nhi\nEOF\n").config.onbuild == (f"RUN {line}\nhi\nEOF",)


def test_mounts_have_buildkits_defaults():
    mounts = [
        "target=.",
        "from=first,src=a,dst=/a,rw",
        "type=cache,target=c/,uid=${U:-5}",
        "type=tmpfs,target=/t,size=1.5k,ro",
        "type=secret,id=a/b",
        "type=secret,target=/k,required=true,mode=0440",
        "type=secret,id=k,env=K",
        "type=ssh",
    ]
    assert action(f"RUN {' '.join(f'--mount={each}' for each in mounts)} x").mounts == (
        BindMount("/w", None, "/", writable=False),
        BindMount("/a", 0, "/a", writable=True),
        CacheMount("/w/c", "c", None, "/", True, 0o755, 5, 0),
        TmpfsMount("/t", 1536, writable=False),
        SecretMount("/run/secrets/b", "a/b", "", False, 0o400, 0, 0),
        SecretMount("/k", "k", "", True, 0o440, 0, 0),
        SecretMount("", "k", "K", False, 0o400, 0, 0),
    )


def test_a_source_of_add_is_a_path_a_url_or_a_repository():
    sources = (
        "a.git https://a.test/a%20b?c https://a.test git://a.test/r#v1:../x http://a.test/r.git?branch=b"
    )
    assert action(f"ADD {sources} /").sources == (
        "a.git",
        UrlSource("https://a.test/a%20b?c", "a.test", "a b", ""),
        UrlSource("https://a.test", "a.test", "__unnamed__", ""),
        GitSource("git://a.test/r", "a.test", "v1", "x", "", False, True),
        GitSource("http://a.test/r.git", "a.test", "refs/heads/b", "", "", False, True),
    )


def test_only_what_the_target_needs_is_planned_or_judged():
    text = """FROM --platform=linux/arm64 other AS arm
        ADD git@a.test:r.git /
        FROM tools AS tools
        FROM mounted AS mounted
        FROM parent
        RUN --network=none --mount=from=mounted,target=/m x
    """
    alone, triggered = (
        plan(text),
        plan(text, onbuild={"parent": ["COPY --from=tools a b", "ADD a b", "RUN y"]}),
    )
    assert (alone.outside, alone.context_paths, alone.uses_network) == (["mounted", "parent"], [], False)
    assert (triggered.outside[0], triggered.context_paths, triggered.uses_network) == ("tools", ["a"], True)
    assert [each.line for each in examine(Recipe(dockerfile=text, target="arm")).refusals] == [1, 2]


def test_what_depends_on_the_image_is_judged_only_once_that_is_at_hand():
    text = "FROM image\nENV COPIED=$SIGNAL\nSTOPSIGNAL $COPIED\nENV A=${NEEDED:?}\nRUN --mount=target=. x"
    assert plan(text).context_paths == plan("FROM image\nCOPY a/$UNKNOWN /").context_paths == ["/"]
    assert plan(text, {"image": ImageConfig(env={"SIGNAL": "INT", "NEEDED": "1"}, workdir="/w")})
    assert [each.line for each in examine(Recipe(dockerfile=text), {"image": ImageConfig()}).refusals] == [
        3,
        4,
        5,
    ]


WRONG = {
    "FETCH x": "no such instruction",
    "RUN --mout=x y": "no flag --mout",
    "RUN --mount=type=disk,target=/a y": "no type of mount 'disk'",
    "RUN --mount=type=cache,taget=/a y": "did you mean 'target'",
    "RUN --mount=type=bind,target=/a,uid=1 y": "takes no uid",
    "RUN --mount=type=secret y": "needs an id or a target",
    "RUN --mount=type=ssh,required y": "no SSH agent",
    "RUN --mount=from=later,target=/a y": "earlier stage",
    "RUN --device=example.test/gpu,required y": "none of the host's devices",
    "RUN --network=bridge y": "default, none or host",
    "RUN []": "list is empty",
    'CMD ["a", 1]': "only strings",
    'CMD ["\\ud800"]': "half of a surrogate pair",
    "COPY a": "and a target",
    "COPY --from=0 a b": "earlier stage",
    "COPY --link=yes a b": "true or false",
    "COPY --chmod=1 --chmod=2 a b": "given twice",
    "COPY --chmod=999 a b": "--chmod takes a mode",
    "COPY --exclude=[z-a] a b": "wrong [range]",
    "COPY https://a.test/x /": "only ADD takes a URL",
    "ADD --checksum=md5:0 https://a.test/x /": "sha256:",
    "ADD --checksum=sha256:0 a /": "a URL or a Git repository",
    "ADD git@a.test:r.git /": "no SSH agent",
    "ADD https://a.test/r.git#--upload-pack=x /": "names no branch",
    "ENV A": "not like NAME=VALUE",
    "ENV A=${B:1}": "a variable must be like",
    'ENV A="x': "not closed",
    "EXPOSE 70000": "not like 80",
    "STOPSIGNAL SIGNOPE": "not a signal",
    "HEALTHCHECK --interval=5 CMD x": "such as 30s",
    "HEALTHCHECK curl": "CMD and a command, or NONE",
    'VOLUME [""]': "must not be empty",
    "ONBUILD FROM a": "other than ONBUILD",
    "SHELL sh -c": "a JSON list",
    "USER": "no arguments",
}


def test_all_that_is_wrong_is_reported_at_once_with_its_line():
    text = "\n".join(["FROM scratch AS first", *WRONG, "FROM scratch AS later"])
    refusals = examine(recipe := Recipe(dockerfile=text, target="first")).refusals
    assert [each.line for each in refusals] == list(range(2, len(WRONG) + 2))
    for refusal, (line, cause) in zip(refusals, WRONG.items(), strict=True):
        assert (refusal.instruction, cause in refusal.message) == (line.split()[0], True), refusal
    with pytest.raises(InvalidRequest, match=f"has {len(WRONG)} problems:\n  line 2, FETCH: "):
        parse(recipe)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no FROM"),
        ("RUN x", "line 1, RUN: only ARG"),
        ("FROM --platform=linux/arm64 a", "linux/amd64, not 'linux/arm64'"),
        ("FROM a\n" * 257, "256 stages"),
        ("FROM a\n" + "RUN x\n" * 1000, "1000 instructions"),
        ("FROM a AS b\n" + "ONBUILD RUN x\n" * 600 + "FROM b", "1000 instructions"),
        ("FROM $UNSET", "give $UNSET a value with --build-arg"),
        ("FROM a\nRUN <<EOF\nx", "line 2, RUN: the here-document has no line 'EOF'"),
        ("# escape=`\n# escape=`\nFROM a", "line 2, escape: this directive may be given only once"),
        ("FROM\N{NO-BREAK SPACE}a", "no-break spaces"),
        (f"FROM a\nCOPY {'a* ' * 50_000}/", "patterns come to more"),
        ("FROM a\nENV A=1\n" + "ENV A=$A$A\n" * 40, "KiB"),
        (f"FROM a\nENV A={'x' * 100_000}\n" + f"COPY {'$A ' * 200}/\n", "KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_dockerfile_that_is_wrong_as_a_whole_or_past_a_limit_is_refused(text, cause):
    with pytest.raises(InvalidRequest) as caught:
        plan(text)
    assert cause in str(caught.value)


PIECES = [*"$\\\"'{}:-+?=[]#%/*, \n\r\ta", "<<", "\nFROM a", "\nARG ", "\nCOPY ", "\nRUN ", "\nENV ", "${a"]
PIECES += ["--from=", "--mount=", "\nONBUILD ", "\nHEALTHCHECK ", "\nADD http://", "\nEXPOSE ", "\nVOLUME "]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_read_or_refused_with_a_message(text):
    found = examine(Recipe(dockerfile=f"FROM scratch\n{text}"))
    assert found.stages
    assert all(each.message for each in found.refusals)
    with suppress(InvalidRequest):
        assert isinstance(expand(text, a="$a"), str)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@given(
    st.text("ab.", min_size=1, max_size=8),
    st.sampled_from(["#", "##", "%", "%%", "/", "//"]),
    st.text("ab.*?", min_size=1, max_size=4),
)
def test_patterns_in_variables_do_as_in_bash(value, operator, pattern):
    text = f"${{V{operator}{pattern}{'/-' * operator.startswith('/')}}}"
    said = subprocess.run(["bash", "-c", f'V={value}; printf %s "{text}"'], capture_output=True, text=True)
    assert expand(text, V=value) == said.stdout


@pytest.mark.parametrize("text", ["+x", "u=rwX,go=rX", "g=u", "a-w,u+s", "o=,g-r+w", "=r", "+t", "640"])
def test_a_symbolic_mode_does_as_chmod_does(tmp_path, text):
    paths = [tmp_path / name for name in ("640", "751", "folder")]
    for path in paths:
        path.mkdir() if path.name == "folder" else path.touch()
        path.chmod(0o700 if path.is_dir() else int(path.name, 8))
    ours = [stat.filemode(ModeChange.parse(text).apply(os.stat(path).st_mode)) for path in paths]
    subprocess.run(["chmod", text, *paths], check=True, umask=0)
    assert ours == [stat.filemode(os.stat(path).st_mode) for path in paths]
