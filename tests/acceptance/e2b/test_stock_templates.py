"""What programs that were written for E2B expect of its default templates."""

from functools import partial

import pytest
from e2b_code_interpreter import Sandbox

from tests.support.processes import scaled

pytestmark = pytest.mark.full


def test_the_default_template_has_the_user_and_the_tools_of_e2bs(create):
    run = create(template="base").commands.run

    found = run("whoami; pwd; echo $HOME; sudo whoami", timeout=scaled(60))
    assert found.stdout.split() == ["user", "/home/user", "/home/user", "root"]
    tools = ["bash", "git", "curl", "python", "python3", "pip", "node", "npm", "tput"]
    assert len(run(f"command -v {' '.join(tools)}", timeout=scaled(60)).stdout.split()) == len(tools)
    installed_to = "/usr/local/bin /usr/local/lib /usr/local/lib/python3*/dist-packages"
    assert run(f"find {installed_to} -maxdepth 0 ! -writable", timeout=scaled(60)).stdout == ""


@pytest.fixture(scope="module")
def interpreter(front):
    """Its first use builds the template, which takes longer than a create of E2B's waits."""
    with front.client() as fleet, fleet.sandbox(template="e2b-code", memory="1G") as warming:
        warming.exec("true")
    with Sandbox.create(timeout=3600, request_timeout=scaled(300)) as box:
        yield box


def test_the_interpreter_is_up_with_its_libraries_loaded(interpreter):
    code = "import os, sys\n[os.getuid(), os.getcwd(), 'pandas' in sys.modules]"
    assert interpreter.run_code(code).results[0].json == [0, "/home/user", True]


def test_numpy_sorts_under_emulation(interpreter):
    code = "import numpy\nx = numpy.random.rand(5000)\nbool((numpy.diff(x[x.argsort()]) >= 0).all())"
    assert interpreter.run_code(code).text == "True"


def test_tables_charts_and_images_come_with_their_data(interpreter):
    run = interpreter.run_code
    [table] = run("import pandas\n(table := pandas.DataFrame({'a': [1, None]}))").results
    assert (table.data, "<table" in table.html) == ({"a": [1, None]}, True)
    [figure] = run("import matplotlib.pyplot as plt\nplt.bar(['x', 'y'], [1, 2])\nplt.show()").results
    assert ([bar.value for bar in figure.chart.elements], figure.png[:5]) == ([1, 2], "iVBOR")
    saved, shown = run("import PIL.Image\ni = PIL.Image.new('L', (1, 1))\ni.save('a.png')\ni.show()").results
    assert saved.png == shown.png is not None


@pytest.mark.parametrize(
    ("language", "define", "use", "text", "fail", "spin"),
    [
        (
            "js",
            "import { sep } from 'path'",
            "sep + process.env.V",
            "/é",
            "null.x",
            "console.log(); for (;;);",
        ),
        ("ts", "const x: string = '/'", "x + process.env.V!", "/é", "let a: = 1", "console.log(); for (;;);"),
        ("r", "x <- '/'", "paste0(x, Sys.getenv('V'))", '[1] "/é"', "stop('no')", "print(1); repeat {}"),
        (
            "java",
            'var x = "/";',
            'x + System.getenv("V")',
            "/é",
            "1 / 0",
            "System.out.println(); while (true) {}",
        ),
    ],
    ids=["javascript", "typescript", "r", "java"],
)
def test_a_language_keeps_its_state_through_errors_and_interrupts(
    interpreter, language, define, use, text, fail, spin
):
    def hang_up(_):
        raise InterruptedError

    run = partial(interpreter.run_code, language=language, timeout=scaled(300))
    assert run(define).error is None
    assert run(fail).error.name.endswith(("Error", "Exception"))
    with pytest.raises(InterruptedError):
        run(spin, on_stdout=hang_up)
    assert run(use, envs={"V": "é"}).text == text


def test_a_plot_in_r_is_an_image(interpreter):
    [plot] = interpreter.run_code("plot(1:3)", "r").results
    assert plot.png.startswith("iVBOR")
