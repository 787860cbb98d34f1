import itertools
import math
import random
import statistics

import pytest

from sandfleet.models.scores import Scoreboard, passes


def overall(lines, name="score"):
    board = Scoreboard(max(map(len, lines)), [])
    for line in lines:
        board.add_line({}, line)
    return board.scores().overall[name]


def test_pass_at_k_is_the_share_of_k_runs_that_hold_a_success():
    lines = [[1] + [0.9] * 11, [0] * 12, [1, 0] * 6]
    rates = overall(lines).pass_at
    assert list(rates) == ["1", "10", "12"]
    for k, rate in rates.items():
        draws = [1 in draw for line in lines for draw in itertools.combinations(line, int(k))]
        assert rate == pytest.approx(sum(draws) / len(draws), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_standard_error_is_that_of_the_lines_means(seed):
    draw = random.Random(seed)
    repeat = draw.randint(1, 4)
    lines = [[draw.random() for _ in range(repeat)] for _ in range(20)]
    means = list(map(statistics.mean, lines))
    stats = overall(lines)
    assert stats.mean == pytest.approx(statistics.mean(means))
    assert stats.stderr == pytest.approx(statistics.stdev(means) / math.sqrt(20))


def test_the_runs_of_one_line_are_independent_and_one_run_has_no_error():
    assert overall([[0, 1, 1, 0]]).stderr == pytest.approx(statistics.stdev([0, 1, 1, 0]) / 2)
    assert overall([[1]]).stderr is None
    assert overall([[1e9 + 0.1]] * 7).stderr == 0


def test_a_null_is_counted_and_is_no_zero():
    stats = overall([[1, None], [None, None], [1, 0]])
    assert (stats.mean, stats.scored, stats.nulls) == (pytest.approx(2 / 3), 3, 3)
    assert (stats.mean_if_nulls_are_zero, stats.pass_at) == (pytest.approx(1 / 3), {"1": 0.75, "2": 1})
    assert (overall([[None]]).mean, overall([[None]]).nulls) == (None, 1)


def test_each_name_and_each_value_of_a_label_has_its_own_statistics():
    board = Scoreboard(1, ["level"])
    board.add_line({"level": "easy"}, [{"tests": 1, "style": 0.5}])
    board.add_line({"level": "easy"}, [{"tests": 0}])
    board.add_line({}, [None])
    scores = board.scores()
    assert {name: (each.mean, each.nulls) for name, each in scores.overall.items()} == {
        "style": (0.5, 2), "tests": (0.5, 1)
    }  # fmt: skip
    assert scores.by["level"]["easy"]["style"].nulls == 1
    assert scores.by["level"][""]["score"].nulls == 1


def test_a_score_passes_if_all_its_numbers_reach_one():
    assert list(map(passes, [1, 2, {"a": 1, "b": 1}])) == [True] * 3
    assert list(map(passes, [None, 0.99, {"a": 1, "b": 0}])) == [False] * 3
