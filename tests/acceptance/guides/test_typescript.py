"""examples/typescript, on the types that openapi-typescript generates with its defaults."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, clean_environment
from tests.support.guides import CHECKOUT

MODULES = Path(sys.prefix) / "tools/typescript/node_modules"


@pytest.mark.full
@pytest.mark.skipif(not MODULES.exists(), reason="infra/test installs TypeScript where there is npm")
def test_a_program_on_the_generated_types_compiles_and_runs_a_job(tmp_path):
    def run(*argv, **options):
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, **options)

    (tmp_path / "node_modules").symlink_to(MODULES)
    source = Path(shutil.copy(CHECKOUT / "examples/typescript/run.mts", tmp_path)).read_text()
    (tmp_path / "wrong.mts").write_text(source.replace("{ command: [", "{ comand: ["))
    with Cluster(tmp_path / "fleet") as cluster:
        url = cluster.add_server().url
        cluster.add_worker()
        run(
            MODULES / ".bin/openapi-typescript",
            f"{url}/openapi.json",
            "--output",
            "sandfleet.d.ts",
            check=True,
        )
        compiled = run(MODULES / ".bin/tsc", "--strict", "--module", "nodenext", "run.mts", "wrong.mts")
        assert [line.partition("(")[0] for line in compiled.stdout.splitlines()] == ["wrong.mts"], (
            compiled.stdout
        )
        token = cluster.call("POST", "/v1/tokens", json={})["token"]
        done = run("node", "run.mjs", env=clean_environment(url=url, token=token))
    assert done.stdout == "succeeded 42\nsucceeded hello\n", done.stderr
