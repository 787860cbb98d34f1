"""`sandfleet setup --refresh` has the embedded fleet's ledger for as long as it needs it."""

import subprocess

from sandfleet.models.local.embedded import make_private_folder, socket_folder
from sandfleet_cli.embedded import control, layout, processes
from tests.support.processes import wait_until


def answers(home):
    ping = ["redis-cli", "-s", processes.redis_socket(home), "ping"]
    return subprocess.run(ping, capture_output=True).stdout == b"PONG\n"


def is_down(home):
    with open(home / layout.ALIVE, "a") as alive:
        return layout.try_lock(alive)


def test_the_ledger_of_a_fleet_that_is_down_runs_only_during_the_block(tmp_path):
    with control.ledger_up(tmp_path):
        wait_until(lambda: answers(tmp_path), "Redis")
        assert not is_down(tmp_path)
    assert (is_down(tmp_path), answers(tmp_path)) == (True, False)


def test_the_ledger_comes_back_if_the_fleet_stops_meanwhile(tmp_path, monkeypatch):
    make_private_folder(socket_folder(tmp_path))
    monkeypatch.setattr(layout, "ask", lambda *_: {"running": 0})
    with open(tmp_path / layout.ALIVE, "a") as fleet:
        assert layout.try_lock(fleet)
        with control.ledger_up(tmp_path):
            fleet.close()
            wait_until(lambda: answers(tmp_path), "Redis")
    assert (is_down(tmp_path), answers(tmp_path)) == (True, False)
