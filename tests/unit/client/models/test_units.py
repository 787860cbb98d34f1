import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.models.spec.units import (
    DURATION_TEXT,
    RATE_TEXT,
    SIZE_TEXT,
    format_size,
    parse_duration,
    parse_priority,
    parse_rate,
    parse_size,
)


@pytest.mark.parametrize(
    ("written", "mib"),
    [
        *((text, 512) for text in (512, 512.0, "512", "512M", "512MiB", "512mb", " 512 m ", ".5G")),
        ("1.5g", 1536),
        ("1T", 1024 * 1024),
        ("1025k", 2),
        ("1b", 1),
    ],
)
def test_sizes_are_binary_and_rounded_up(written, mib):
    assert parse_size(written) == mib


@pytest.mark.parametrize(
    "written", ["", "M", "-1", "1e3", "1,5G", "1X", "1GG", "\u0661", True, None, [1], 1e400]
)
def test_a_bad_size_shows_how_to_write_one(written):
    with pytest.raises(ValueError, match="is not a size; write it like 512M"):
        parse_size(written)


@pytest.mark.parametrize(("mib", "text"), [(128, "128M"), (1024, "1G"), (1536, "1.5G")])
def test_a_size_is_shown_as_it_can_be_written(mib, text):
    assert format_size(mib) == text


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(90, 90), (0.5, 0.5), ("90s", 90), ("1h30m", 5400), ("1H 30M", 5400), ("250ms", 0.25), ("2d", 172800)],
)
def test_durations(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize("written", ["", "s", "-5", "1h30", "10 minutes", "1:30", True, None, float("nan")])
def test_a_bad_duration_shows_how_to_write_one(written):
    with pytest.raises(ValueError, match="is not a duration; write it like 90"):
        parse_duration(written)


@pytest.mark.parametrize(
    ("written", "level"), [("low", 10), ("Normal", 50), ("HIGH", 90), (0, 0), ("100", 100), (51.0, 51)]
)
def test_priorities(written, level):
    assert parse_priority(written) == level


@pytest.mark.parametrize("written", ["urgent", -1, 101, 50.5, True, None])
def test_a_bad_priority_lists_the_good_ones(written):
    with pytest.raises(ValueError, match="low, normal, high or a number from 0 to 100"):
        parse_priority(written)


@pytest.mark.parametrize(
    ("parse", "pattern"),
    [(parse_size, SIZE_TEXT), (parse_rate, RATE_TEXT), (parse_duration, DURATION_TEXT)],
    ids=["size", "rate", "duration"],
)
@given(data=st.data())
def test_what_is_accepted_and_stored_reads_back_the_same(parse, pattern, data):
    edges = st.sampled_from([999999999999999.9, "999999999999t", "999999999999999d", "0.0000000000001"])
    try:
        stored = parse(data.draw(edges | st.floats() | st.from_regex(pattern, fullmatch=True)))
    except ValueError:
        return
    assert parse(stored) == pytest.approx(stored, rel=1e-9, abs=0)


def test_a_long_text_is_refused_and_not_cut_to_a_duration():
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration("1s" * 32 + "nonsense")
