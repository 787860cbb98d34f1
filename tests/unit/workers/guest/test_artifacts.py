import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import ProtocolError
from sandfleet_workers.guest.artifacts import ArtifactChecker, ArtifactHeader


@pytest.fixture
def inspector():
    return ArtifactChecker(["*.xml"], max_entries=1000, max_bytes=100)


@pytest.mark.parametrize("path", ["", "/a", "a/", "a//b", ".", "a/../b", "a\0", "x" * 256, "a/" * 2048 + "a"])
def test_a_path_that_could_mislead_is_a_breach(inspector, path):
    with pytest.raises(ProtocolError):
        inspector.check(ArtifactHeader(kind="file", path=path))


def test_modes_lose_their_special_bits(inspector):
    assert inspector.check(ArtifactHeader(kind="file", path="a", mode=0o106755)).mode == 0o755


def test_a_pattern_without_a_match_is_listed_once_in_the_hosts_own_words(inspector):
    assert inspector.check(ArtifactHeader(kind="unmatched", path="../x")).path == "*.xml"
    with pytest.raises(ProtocolError):
        inspector.check(ArtifactHeader(kind="unmatched"))


def test_skipped_entries_are_bounded(inspector):
    for _ in range(messages.MAX_SKIPPED):
        inspector.check(ArtifactHeader(kind="skipped", path="a"))
    with pytest.raises(ProtocolError):
        inspector.check(ArtifactHeader(kind="skipped", path="a"))


def test_deep_paths_count_against_the_limit(inspector):
    for number in range(10):
        inspector.check(ArtifactHeader(kind="file", path=f"{number}/" + "a/" * 2000 + "a"))
    assert inspector.full


CLAIMS = st.builds(
    ArtifactHeader,
    kind=st.sampled_from(["file", "link", "folder"]),
    path=st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join),
    size=st.integers(0, 60),
    target=st.just("/etc"),
)


@given(st.lists(CLAIMS, max_size=20))
def test_what_is_admitted_is_within_the_limits_and_nothing_lies_beneath_a_link_or_file(claims):
    inspector = ArtifactChecker([], max_entries=8, max_bytes=100)
    admitted = [entry for entry in map(inspector.check, claims) if entry.kind != "skipped"]
    paths = [entry.path for entry in admitted]
    assert len(set(paths)) == len(paths) <= 8
    assert sum(entry.size for entry in admitted) <= 100
    for leaf in (entry.path for entry in admitted if entry.kind != "folder"):
        assert not any(path.startswith(f"{leaf}/") for path in paths)


@pytest.mark.parametrize(
    ("claim", "missing"),
    [
        (ArtifactHeader(kind="unmatched", size=0), False),
        (ArtifactHeader(kind="unmatched", size=1), True),
        (ArtifactHeader(kind="skipped", path="out/pipe", reason="it is a FIFO"), False),
        (ArtifactHeader(kind="skipped", path="pipe", reason="it is a FIFO"), True),
        (
            ArtifactHeader(
                kind="skipped", path="out/a", reason="it is a FIFO; whatever else is skipped goes unlisted"
            ),
            True,
        ),
        (ArtifactHeader(kind="skipped", path="out/a", reason="it cannot be read: Input/output error"), True),
        (ArtifactHeader(kind="file", path="out/large", size=101), True),
    ],
)
def test_what_was_asked_for_and_skipped_is_missing(claim, missing):
    inspector = ArtifactChecker(["*.xml", "out", "/work/./pipe"], max_entries=10, max_bytes=100, cwd="/work")
    entry = inspector.check(claim)
    assert (entry.kind, entry.missing) == ("skipped", missing)
