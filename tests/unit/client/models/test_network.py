import random

from sandfleet.models.spec.network import Network, permits

HOSTS = ("*", "*.test", "*.a.test", "a.test", "x.a.test", "b.test")
PLACES = [(host, port) for host in (*HOSTS[3:], "y.a.test", "c.test", "other") for port in (22, 80, 443)]


def reach(network):
    return {place for place in PLACES if permits(network.allow, *place)} | set(network.packages)


def test_within_gives_exactly_what_both_networks_reach():
    rng = random.Random(1)

    def some():
        allow = [
            host + rng.choice(("", ":22", ":80", ":443")) for host in rng.choices(HOSTS, k=rng.randrange(4))
        ]
        return Network(allow=allow, packages=rng.sample(["pypi", "npm"], rng.randrange(3)))

    for _ in range(500):
        ours, theirs = some(), some()
        assert reach(ours.within(theirs)) == reach(ours) & reach(theirs), (ours, theirs)
        assert ours.covers(theirs) == (reach(theirs) <= reach(ours)), (ours, theirs)
