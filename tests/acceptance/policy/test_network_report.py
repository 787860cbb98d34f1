from tests.support.faults import PATIENCE, drain, running, undrain
from tests.support.processes import wait_until

UNTIL_LATE_RESOLVES = """
wget -qO /dev/null http://a.test/bytes/100000; wget -q http://b.test/
echo started
until wget -qO /dev/null http://late.test/; do sleep 0.2; done
"""


def test_a_result_has_its_traffic_from_before_a_suspension_and_none_of_a_parents(cluster, fleet, internet):
    fields = {"network": {"allow": ["a.test", "late.test"]}, "preemptible": True, "after": "freeze"}
    job = running(fleet, UNTIL_LATE_RESOLVES, **fields)
    drain(cluster, cluster.workers[0])
    try:
        wait_until(lambda: job.status().state == "suspended", "the suspension", 120)
    finally:
        undrain(cluster, cluster.workers[0])
    internet.names.addresses["late.test"] = internet.address
    result = job.wait(PATIENCE)
    decisions = {(each.host, each.allowed) for each in result.network.decisions}
    assert decisions >= {("a.test", True), ("b.test", False), ("late.test", True)}
    assert (result.state, result.network.received > 100_000) == ("succeeded", True)
    assert fleet.run("true", from_=job.id).network is None
