"""The routes that need a running sandbox do what /openapi.json says. None of them takes an address."""

import pytest

from tests.support.cluster import SMALL, Cluster
from tests.support.schemathesis import run_schemathesis


@pytest.mark.full
def test_schemathesis_finds_no_fault_in_a_sandboxes_traffic(tmp_path):
    with Cluster(tmp_path / "fleet") as cluster:
        server = cluster.add_server()
        cluster.add_worker()
        with cluster.client() as fleet, fleet.sandbox(idle_timeout=0, **SMALL) as box:
            stored = {"sandbox_id": box.id, "process_id": box.spawn("echo hello").id}
            flags = ("--include-tag", "sandbox traffic", "--max-examples", "20", "--continue-on-failure")
            succeeded = run_schemathesis(server.url, cluster.token, stored, tmp_path, *flags)
            assert succeeded >= {"exec_command", "start_process", "get_output", "write_file", "read_file"}
            assert box.state == "running"
