import itertools
from collections import deque

from sandfleet_templates.agent.link import GuestLink, HostLink
from sandfleet_workers.guest.heartbeat import Heartbeat, HeartbeatPolicy


def connected():
    host, guest = HostLink(), GuestLink()
    host.resync()
    guest.receive(host.transmit())
    host.receive(guest.transmit())
    return host, guest


def ticks_until_lost(policy, *, booted=True):
    link = HostLink()
    if booted:
        link.resync()
    heartbeat = Heartbeat(link, policy)
    return next((tick for tick in range(1, 1000) if not heartbeat.tick()), None)


def test_silence_counts_only_while_the_guest_has_a_chance_to_run():
    assert ticks_until_lost(HeartbeatPolicy(limit=30)) == 30
    assert ticks_until_lost(HeartbeatPolicy(limit=30, chance=lambda seconds: seconds / 8)) == 240
    assert ticks_until_lost(HeartbeatPolicy(limit=30, chance=lambda seconds: 0)) is None


def test_a_booting_guest_gets_longer():
    assert ticks_until_lost(HeartbeatPolicy(limit=30), booted=False) == 120


def test_a_slow_guest_is_not_lost_and_gets_through():
    host, guest = connected()
    heartbeat = Heartbeat(host, HeartbeatPolicy(limit=30))
    guest.send(b"at last")
    under_way, given = deque([b""] * 25), b""
    for _ in range(200):
        assert heartbeat.tick()
        guest.receive(host.transmit())
        under_way.append(guest.transmit())
        given += host.receive(under_way.popleft())
    assert given == b"at last"


def test_a_guest_that_waits_for_the_rest_of_a_frame_is_freed():
    host, guest = connected()
    heartbeat = Heartbeat(host, HeartbeatPolicy())
    host.send(b"x" * 60_000)
    given = guest.receive(host.transmit()[:100])
    for _ in range(5):
        assert heartbeat.tick()
        given += guest.receive(host.transmit() + host.transmit())
        host.receive(guest.transmit())
    assert given == b"x" * 60_000


def test_time_that_a_guest_waits_for_a_cpu_is_not_silence():
    starved = itertools.count(step=0.75).__next__
    assert ticks_until_lost(HeartbeatPolicy(limit=30, starved=starved)) == 120
