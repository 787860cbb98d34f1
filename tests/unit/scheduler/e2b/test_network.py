import pytest

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.network import Network
from sandfleet_scheduler.e2b.control.network import EgressRules, network_of

REGISTRIES = Network(packages=["pypi"])
WIDER = Network(allow=["*.corp.test"], packages=["pypi"])
ALL = "0.0.0.0/0"


@pytest.mark.parametrize(
    ("rules", "default", "internet", "allow", "packages"),
    [
        ({}, WIDER, True, ["*.corp.test"], ["pypi"]),
        ({}, WIDER, False, [], []),
        ({"denyOut": [ALL]}, WIDER, True, [], []),
        ({"allowOut": ["A.test"]}, WIDER, True, ["*.corp.test", "a.test"], ["pypi"]),
        (
            {"allowOut": ["a.test", "192.0.2.1/32"], "denyOut": [ALL]},
            WIDER,
            True,
            ["a.test", "192.0.2.1"],
            [],
        ),
        ({"allowOut": ["a.test"]}, WIDER, False, ["a.test"], []),
        ({"allowOut": [ALL]}, REGISTRIES, True, ["*"], ["pypi"]),
        ({"denyOut": ["192.0.2.0/24"]}, REGISTRIES, True, [], ["pypi"]),
    ],
)
def test_rules_become_a_network(rules, default, internet, allow, packages):
    network = network_of(EgressRules.model_validate(rules), default, internet=internet)
    assert (network.allow, network.packages) == (allow, packages)


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"allowOut": ["192.0.2.0/24"]}, "192.0.2.0/24"),
        ({"allowOut": ["2001:db8::1"]}, "2001:db8::1"),
        ({"denyOut": ["a.test"]}, "a.test"),
        ({"denyOut": ["192.0.2.1"]}, "denyOut"),
    ],
)
def test_a_rule_that_would_not_hold_is_refused(rules, named):
    with pytest.raises(InvalidRequest, match=named):
        network_of(EgressRules.model_validate(rules), WIDER, internet=True)
