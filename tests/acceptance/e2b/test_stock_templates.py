"""What programs that were written for E2B expect of its default templates."""

import pytest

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
