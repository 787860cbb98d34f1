import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, clean_environment
from tests.support.containers import busybox_image, with_host_programs
from tests.support.internet import Names, Web, loopback_address, need_network
from tests.support.processes import scaled
from tests.support.stacks import SMALL_BUILD, succeeded

HERE = Path(__file__).parent
HARBOR = Path(sys.prefix, "harbor/bin/harbor")


class Harbor:
    """The stock command, under its own Python, with this checkout's client."""

    def __init__(self, cluster, folder):
        self.folder, self.job = folder, None
        self.env = clean_environment(url=cluster.servers[0].url, token=cluster.token) | {
            "PYTHONPATH": os.pathsep.join([str(HERE.parents[2] / "client"), str(HERE / "agents")]),
            "HOME": str(folder),
            "COLUMNS": "200",
            # Otherwise each would call its maker.
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        self._jobs = 0

    def start(self, task, *options, **env):
        self._jobs += 1
        self.job = f"{self.folder.name}-{self._jobs}"
        argv = [HARBOR, "run", "--env", "sandfleet.harbor:SandfleetEnvironment", "--path", task, "--yes"]
        argv += ["--quiet", "--job-name", self.job, "--timeout-multiplier", str(scaled(2)), *options]
        output = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(argv, env=self.env | env, cwd=self.folder, text=True, **output)

    def run(self, task, *options, **env):
        """Return the trials' results."""
        process = self.start(task, *options, **env)
        try:
            self.output = process.communicate(timeout=scaled(800))[0]
        finally:
            process.kill()
        return [json.loads((trial / "result.json").read_text()) for trial in self.trials]

    @property
    def trials(self):
        return sorted(each.parent for each in (self.folder / "jobs" / self.job).glob("*/result.json"))

    def rewards(self, task, *options, **env):
        results = self.run(task, *options, **env)
        assert results, self.output
        for result in results:
            assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        return [result["verifier_result"]["rewards"]["reward"] for result in results]


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Its guests can reach `a.test` and `b.test`."""
    if not HARBOR.exists():
        pytest.skip(f"there is no {HARBOR}; `infra/test --full` installs it")
    need_network()
    with ExitStack() as stack:
        stack.enter_context(Web(address := loopback_address(), 80))
        names = stack.enter_context(Names())
        names.addresses = dict.fromkeys(["a.test", "b.test"], address)
        cluster = stack.enter_context(Cluster(tmp_path_factory.mktemp("harbor")))
        cluster.add_server()
        egress = {"egress_allow": "127.0.0.0/8", "egress_resolvers": f"127.0.0.1:{names.port}"}
        cluster.add_worker(slots=8, cpus=16, memory="16G", disk="1T", pool_size=0, **egress)
        yield cluster


@pytest.fixture(scope="package")
def fleet(cluster, tmp_path_factory):
    """Has an alias for the image `tools.test/bash:1`."""
    image = with_host_programs(busybox_image(tmp_path_factory.mktemp("image") / "bash"), "/bin/bash")
    with cluster.client() as client:
        succeeded(client.import_template("bash", image.folder, **SMALL_BUILD))
        client.alias_template("tools.test/bash:1", "bash")
        yield client


@pytest.fixture
def harbor(cluster, fleet, tmp_path):
    return Harbor(cluster, tmp_path)
