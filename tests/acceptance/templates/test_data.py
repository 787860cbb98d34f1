"""The template `data`, whose kernel is up before any sandbox exists."""

import pytest

from tests.support.code import SECRET, value
from tests.support.vms import stock

pytestmark = pytest.mark.full
IS_LOADED = "import sys; 'pandas' in sys.modules"


@pytest.fixture(scope="module")
def fleet(cluster):
    stock("data")  # the worker could not build it, as its pip index is a stand-in
    with cluster.client() as fleet:
        fleet.set_secret("KEY", SECRET)
        yield fleet


@pytest.fixture(scope="module")
def box(fleet):
    with fleet.sandbox(template="data", cwd="/srv", env={"OWN": "box"}, secrets=["KEY"], pids=77) as box:
        yield box


def test_the_first_cell_finds_the_libraries_loaded_and_the_surroundings_of_a_command(box):
    first = box.run_code(IS_LOADED)
    assert (first.text, first.execution_count, first.stdout, first.stderr) == ("True", 1, b"", b"")
    assert value(box, "[name for name in ('table', 'numpy', 'x') if name in globals()]") == "[]"
    look = "id; pwd; env | sort; cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/pids.max"
    seen = box.run_code(f"import os; os.system({look!r});").stdout
    assert seen == box.exec(look).stdout
    assert {b"/srv", b"OWN=box", b"KEY=***", b"77"} <= set(seen.splitlines())


def test_a_chart_is_an_image_and_a_table_is_html(box):
    cell = box.run_code(
        "import matplotlib.pyplot as plt, pandas as pd\n"
        "table = pd.DataFrame({'key': [os.environ['KEY']], 'n': [42]})\n"
        "plt.plot([1, 2]); plt.show()\n"
        "table"
    )
    chart, table = cell.results
    assert (chart["image/png"][:8], cell.stderr) == (b"\x89PNG\r\n\x1a\n", b"")
    assert ("<td>42</td>" in table["text/html"], "<td>***</td>" in table["text/html"]) == (True, True)


def test_that_kernel_is_interrupted_and_dies_like_any_other(box):
    assert box.run_code("while True: pass", timeout=1).error.name == "KeyboardInterrupt"
    box.freeze()
    assert value(box, "int(table.n[0])") == "42"
    cell = box.run_code("hoard = []\nwhile True: hoard.append(b'x' * 2**24)")
    assert (cell.error.name, "exited with 137 (out of memory" in cell.reason) == ("KernelDied", True)


def test_clones_draw_their_own_random_numbers(fleet):
    def draw():
        with fleet.sandbox(template="data") as box:
            return box.run_code("import numpy, random; print(random.random(), numpy.random.rand())").stdout

    assert len({*draw().split(), *draw().split()}) == 4


@pytest.mark.parametrize(
    ("options", "look", "expected"),
    [
        ({"user": "user"}, "os.getuid()", "1000"),
        ({"env": {"PYTHONPATH": "/opt"}}, "'/opt' in sys.path", "True"),
    ],
)
def test_a_sandbox_that_the_kernel_does_not_suit_gets_a_new_one(fleet, options, look, expected):
    with fleet.sandbox(template="data", **options) as box:
        assert value(box, f"import os, sys; {look}") == expected
