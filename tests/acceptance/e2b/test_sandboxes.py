"""The life cycle of sandboxes through E2B's stock Python SDK."""

import secrets
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from tests.support.e2b import BUSYBOX, native_id
from tests.support.processes import wait_until

BOOT = "cat /proc/sys/kernel/random/boot_id"


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_sandbox_is_a_native_one_whose_labels_are_its_metadata(front, create):
    box = create(metadata={"a b": "c&d=%41é"}, timeout=600)
    info = box.get_info()
    assert (info.metadata, info.state, info.memory_mb) == ({"a b": "c&d=%41é"}, SandboxState.RUNNING, 128)
    found = Sandbox.list(SandboxQuery(metadata=info.metadata)).next_items()
    assert [each.sandbox_id for each in found] == [box.sandbox_id]
    with front.client() as fleet:
        native = fleet.get_sandbox(native_id(box)).status()
    assert (native.labels["a b"], native.network.packages) == ("c&d=%41é", ["pypi", "npm", "apt"])

    Sandbox.connect(box.sandbox_id, timeout=10)
    assert box.get_info().end_at == info.end_at
    Sandbox.connect(box.sandbox_id, timeout=7200)
    assert seconds_left(box) > 3600

    running = box.commands.run("sleep 600", background=True)
    assert (box.kill(), box.kill(), box.is_running()) == (True, False, False)
    with pytest.raises(TimeoutException, match="killed"):
        running.wait()
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(box.sandbox_id)


def test_only_connect_wakes_a_paused_sandbox_and_its_processes_go_on(create):
    box = create(lifecycle={"on_timeout": "pause"})
    reader = box.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
    assert box.get_info().state == SandboxState.PAUSED
    assert seconds_left(box) > timedelta(days=29).total_seconds()
    for use in (lambda: box.commands.run("true"), reader.wait):
        with pytest.raises(TimeoutException, match="paused"):
            use()

    box.connect(timeout=900)
    assert 600 < seconds_left(box) <= 900
    again = box.commands.connect(reader.pid)
    box.commands.send_stdin(reader.pid, "it\n")
    assert again.wait().stdout == "got it\n"

    box.set_timeout(0)
    wait_until(lambda: box.get_info().state == SandboxState.PAUSED, "its timeout to pause it")


@pytest.mark.full
def test_a_timeout_kills_by_default(create):
    box = create(timeout=1)
    wait_until(lambda: not box.is_running(), "its timeout")
    wait_until(lambda: not box.kill(), "its end")


@pytest.mark.full
def test_with_auto_resume_a_command_wakes_it(create):
    box = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    boot = box.commands.run(BOOT).stdout
    box.set_timeout(0)
    wait_until(lambda: not box.is_running(), "its timeout to pause it")
    assert box.commands.run(BOOT).stdout == boot
    assert box.is_running()


@pytest.mark.full
def test_a_pause_without_memory_keeps_the_files_and_boots_afresh(create):
    box = create()
    boot = box.commands.run(f"echo kept >file; {BOOT}").stdout
    box.pause(mode="filesystem")
    kept, after = box.connect().commands.run(f"cat file; {BOOT}").stdout.splitlines(keepends=True)
    assert (kept, after != boot) == ("kept\n", True)


def test_a_snapshot_is_a_template_by_its_id_and_by_its_name(create):
    box, name = create(envs={"A": "1"}), f"saved-{secrets.token_hex(4)}"
    box.commands.run("echo kept >file")
    taken = box.create_snapshot(name)
    assert Sandbox.list_snapshots(sandbox_id=box.sandbox_id).next_items() == [taken]
    assert Sandbox.list_snapshots(name=f"{name}-other").next_items() == []
    for reference in (taken.snapshot_id, name):
        assert create(template=reference).commands.run("cat file; echo $A").stdout == "kept\n1\n"
    assert (Sandbox.delete_snapshot(name), Sandbox.delete_snapshot(taken.snapshot_id)) == (True, False)
    with pytest.raises(SandboxException, match="404"):
        create(template=name)


def test_pages_of_forks_come_in_both_orders_and_end_exactly(create):
    box = create(metadata=(metadata := {"run": secrets.token_hex(4)}))
    forks = box.fork(count=2, timeout=120)
    try:
        ids = [each.sandbox_id for each in (box, *forks)]
        assert seconds_left(forks[0]) <= 120
        for order, expected in (("asc", ids), ("desc", ids[::-1])):
            pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1, order=order)
            assert [pages.next_items()[0].sandbox_id for _ in ids] == expected
            assert not pages.has_next
    finally:
        for each in forks:
            each.kill()


def test_explicit_rules_become_its_network(front, create):
    box = create(network={"allow_out": ["api.example.test"], "deny_out": ["0.0.0.0/0"]})
    with front.client() as fleet:
        native = fleet.get_sandbox(native_id(box))
        assert native.status().network.model_dump() == {"allow": ["api.example.test"], "packages": []}
        box.update_network({"allow_internet_access": False})
        assert not native.status().network


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mcp": {"github": {}}}, "mcp"),
        ({"network": {"allow_out": ["192.0.2.0/24"]}}, "192.0.2.0/24"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"a": "b"}}}]}}}, "rules"),
        ({"volume_mounts": {"/data": "name"}}, "volumeMounts"),
        ({"metadata": {"e2b.public": "true"}}, "e2b.public"),
        ({"template": "nothing-like-it"}, "nothing-like-it"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, named):
    with pytest.raises(SandboxException, match=named):
        Sandbox.create(**{**BUSYBOX, **options})


def test_a_strict_pause_is_refused_by_name():
    with pytest.raises(SandboxException, match="requireHealthyGuest"):
        Sandbox.pause("sbx" + "0" * 25, strict=True)


def test_a_wrong_key_is_the_exception_for_that():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 76)
