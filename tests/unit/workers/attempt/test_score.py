import pytest

from sandfleet_workers.attempt.score import NoScore, score_of
from sandfleet_workers.masking import Masks


@pytest.mark.parametrize(
    ("text", "code", "score"),
    [(None, 0, 1), (None, 1, 0), (None, 137, 0), (b"0.25\n", 1, 0.25), (b"0", 0, 0), (b" -3\r\n", 127, -3)],
)
def test_the_file_decides_and_else_the_exit_code(text, code, score):
    assert score_of(text, code, Masks()) == score


@pytest.mark.parametrize(
    "text",
    [b"", b"NaN", b"1e999", b"true", b'"1"', b"null", b"[1]", b"{}", b'{"a": {"b": 1}}', b"\xff", b"1\n0"],
)
def test_what_is_no_number_is_no_score(text):
    with pytest.raises(NoScore, match="must hold a JSON number"):
        score_of(text, 0, Masks())


@pytest.mark.parametrize("code", [126, 127])
def test_a_grader_that_could_not_start_its_program_gives_no_zero(code):
    with pytest.raises(NoScore, match="missing or cannot be run"):
        score_of(None, code, Masks())


def test_a_secret_is_masked_in_names_and_in_a_complaint():
    masks = Masks(["hunter2hunter2"])
    assert score_of(b'{"hunter2hunter2": 1}', 0, masks) == {"***": 1}
    with pytest.raises(NoScore, match=r"not 'x{75}\*\*\*'"):
        score_of(b"x" * 75 + b"hunter2hunter2", 0, masks)
