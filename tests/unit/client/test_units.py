import pytest

from sandfleet._units import format_size, parse_duration, parse_priority, parse_size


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
