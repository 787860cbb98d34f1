"""The examples in the first release's docs, unchanged, on today's code."""

import json
import re
import shutil
import textwrap

import pytest

from tests.compatibility.upgrade.old_examples import FILES, LEFT_OUT, ON_A_SERVER, ON_AN_EMBEDDED_FLEET
from tests.support.checkouts import repository
from tests.support.cluster import Cluster, Embedded, clean_environment
from tests.support.guides import run_script
from tests.support.internet import Internet, need_network
from tests.support.processes import free_port
from tests.support.registries import Registries

pytestmark = pytest.mark.full
_BLOCK = re.compile(r"(?ms:^```\w*\n(.*?)^```$)|(?<=\n\n)((?:    .*\n|\n(?=    ))+)")
_PLACE = re.compile(r"<<(\d+)(?::(\d+))?>>")
_NOT_FOR_USERS = ("architecture", "guest", "performance", "snapshots", "testing")


def blocks_of(page):
    """Fenced and indented ones."""
    return [
        textwrap.dedent(fenced or indented).rstrip() for fenced, indented in _BLOCK.findall(page.read_text())
    ]


def check(release, folder, env, page, script, *texts):
    blocks = blocks_of(release.tree / page)

    def code(place):
        block = blocks[int(place[1])]
        return block.splitlines()[int(place[2])] if place[2] else block

    repository(folder, FILES)
    for name, text in FILES.items():
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    shutil.copytree(release.tree / "examples", folder / "examples")
    own = {"no_proxy": "127.0.0.1", "XDG_DATA_HOME": str(folder.parent), "INSPECT_DISPLAY": "plain"}
    done = run_script("exec 2>&1\n" + _PLACE.sub(code, script), env=env | own, cwd=folder)
    assert [text for text in texts if text not in done.stdout] == [], done.stdout


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need_network()
    folder = tmp_path_factory.mktemp("examples")
    with Internet(folder, ["api.example.test"]) as internet, Registries() as registries:
        registries.add_wheel("rich", "1.0")
        settings = internet.settings | registries.settings | {"minters": json.dumps({"registry": ["date"]})}
        with Cluster(folder, disk="1T", **settings) as cluster:
            cluster.add_server()
            cluster.add_worker(slots=8, memory="12G")
            yield cluster


@pytest.mark.parametrize("example", ON_A_SERVER, ids=" ".join)
def test_an_example_runs_on_a_server(release, cluster, example, tmp_path):
    env = clean_environment(url=cluster.servers[0].url, token=cluster.token)
    check(release, tmp_path / "work", env, example[0], *ON_A_SERVER[example])


@pytest.mark.parametrize("example", ON_AN_EMBEDDED_FLEET, ids=" ".join)
def test_an_example_runs_on_an_embedded_fleet(release, example, tmp_path):
    with Embedded(tmp_path / "home", share_bases=True, pool_size=0) as fleet:
        env = fleet.env | {"PORT": str(free_port())}
        check(release, tmp_path / "work", env, example[0], *ON_AN_EMBEDDED_FLEET[example])


def test_every_block_is_run_or_has_a_reason_not_to_be(release):
    scripts = (ON_A_SERVER | ON_AN_EMBEDDED_FLEET).items()
    used = {
        (page, int(number)) for (page, _), (script, *_) in scripts for number, _ in _PLACE.findall(script)
    }
    pages = [release.tree / "README.md", *(release.tree / "docs").glob("*.md")]
    written = {
        (str(page.relative_to(release.tree)), number)
        for page in pages
        if page.stem not in _NOT_FOR_USERS
        for number in range(len(blocks_of(page)))
    }
    assert written - used == {(page, number) for page in LEFT_OUT for number in LEFT_OUT[page]}
