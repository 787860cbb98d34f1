"""What the VMs of one template have in common, and what they leave on a worker."""

from contextlib import suppress
from functools import partial

import pytest

from tests.support import idle_host
from tests.support.cluster import SMALL, Cluster
from tests.support.processes import wait_until
from tests.support.templates import SHAPE, template

RANDOM = "cat /proc/sys/kernel/random/uuid"
DISK_SIZE = "df -Pm / | awk 'END { print $2 }'"
SERVICE = ["--start", f"{RANDOM} > /tmp/started", "--on-restore", f"{RANDOM} > /tmp/$SANDFLEET_RESTORE"]


def files_of(worker, folder):
    return set(worker.home.glob(f"worker/machines/{folder}/*"))


@pytest.mark.full
def test_each_copy_of_a_vm_runs_the_on_restore_command_and_a_removed_template_leaves_no_base(cluster):
    token, [worker] = cluster.add_tenant("renewing"), cluster.workers
    before = files_of(worker, "bases")
    template(cluster, "build", "seeded", "--base", "base", *SERVICE, token=token)
    look = "cat /tmp/started /tmp/clone /etc/machine-id"
    with cluster.client(token=token) as fleet:
        other = fleet.run(look, template="seeded", **SHAPE).stdout.split()
        with fleet.sandbox(template="seeded", idle_timeout=0, **SHAPE) as box:
            own = box.exec(look).stdout.split()
            assert [mine == theirs for mine, theirs in zip(own, other, strict=True)] == [True, False, False]
            [child] = box.fork(1)
            *kept, machine_id, renewed = child.exec(f"{look} /tmp/fork").stdout.split()
            assert (kept, len({machine_id, own[2]}), len(renewed)) == (own[:2], 2, 36)
            child.destroy()
            box.freeze()
            assert box.exec(f"{look} /tmp/fork").stdout.split() == own, "a resume is no copy"
        [base] = files_of(worker, "bases") - before
        template(cluster, "remove", "seeded", token=token)
        for snapshot in list(fleet.snapshots()):
            fleet.remove_snapshot(snapshot.id)
    wait_until(lambda: not base.exists(), "its base to go")


def test_jobs_with_three_different_disks_are_clones_of_one_base(cluster):
    [worker] = cluster.workers
    with cluster.client(token=cluster.add_tenant("growing", max_warm_shapes=1)) as fleet:
        after_each = []
        for disk in (3000, 256, 700):
            result = fleet.run(DISK_SIZE, **SMALL | {"disk": disk})
            assert (result.start, 0.9 * disk < int(result.stdout) <= disk) == ("restore", True)
            after_each.append(files_of(worker, "bases"))
    assert after_each == [after_each[0]] * 3


@pytest.mark.full
def test_services_that_write_much_start_and_their_base_serves_a_larger_disk(cluster, fleet):
    start = f"head -c 300m /dev/zero > /big && {RANDOM} > /tmp/started"
    template(cluster, "build", "bulky", "--base", "base", "--start", start, "--disk", "1G")
    look = f"cat /tmp/started; {DISK_SIZE}"
    first, second = (
        fleet.run(look, template="bulky", **SHAPE | {"disk": disk}).stdout.split() for disk in ("1G", "2G")
    )
    assert (first[0] == second[0], 900 < int(first[1]) <= 1024, 1900 < int(second[1]) <= 2048) == (True,) * 3


@pytest.mark.full
def test_on_restore_is_inherited_and_a_build_fails_with_it(cluster, fleet):
    template(cluster, "build", "parent", "--base", "base", "--on-restore", "! ls /broken")
    failed = template(cluster, "build", "child", "--base", "parent", "--run", "touch /broken", check=False)
    assert b"its on-restore command exited with 1, and said: /broken" in failed.stderr
    template(cluster, "build", "child", "--base", "parent", "--run", "touch /broken", "--on-restore", "")


@pytest.mark.full
def test_a_prime_command_is_tried_by_its_build_and_warms_its_heirs_without_a_trace(tmp_path):
    prime = "touch /tmp/primed; cat /large > /dev/null"
    look = "grep -w Cached /proc/meminfo; ls /tmp"
    with Cluster(tmp_path, priming=True) as cluster:
        cluster.add_server()
        worker = cluster.add_worker(prefix=idle_host.PREFIX)
        failed = template(cluster, "build", "parent", "--base", "base", "--prime", prime, check=False)
        assert b"its prime command exited with 1, and said: cat: can't open '/large'" in failed.stderr
        large = "head -c 20m /dev/urandom > /large"
        template(cluster, "build", "parent", "--base", "base", "--run", large, "--prime", prime)
        template(cluster, "build", "heir", "--base", "parent", "--run", "true")
        with cluster.client() as fleet:

            def cached_mebibytes():
                _, kibibytes, _ = fleet.run(look, template="heir", **SHAPE).stdout.split()
                return int(kibibytes) >> 10

            cold = min(cached_mebibytes() for _ in range(2))
            wait_until(lambda: '"primed": true' in worker.log.read_text(), "a primed base", 120)
            wait_until(lambda: cached_mebibytes() >= cold + 19, "a job to start from it")


@pytest.mark.full
def test_tenants_whose_templates_are_equal_share_no_memory(cluster):
    seen = []
    for tenant in ("first", "second"):
        token = cluster.add_tenant(tenant)
        template(cluster, "build", "twin", "--base", "base", *SERVICE, token=token)
        with cluster.client(token=token) as fleet:
            seen += [fleet.run("cat /tmp/started", template="twin", **SHAPE).stdout for _ in range(2)]
    assert [seen.index(each) for each in seen] == [0, 0, 2, 2]


@pytest.mark.full
def test_jobs_past_a_tenants_warm_shapes_boot_and_cost_nobody_a_base(cluster, fleet):
    [worker] = cluster.workers
    assert fleet.run("true", **SMALL).start == "restore"
    before = files_of(worker, "bases")
    with cluster.client(token=cluster.add_tenant("restless", max_warm_shapes=1)) as restless:
        results = [restless.run("true", **SMALL | {"memory": size}) for size in (SMALL["memory"], "129M")]
    assert [(each.state, each.start) for each in results] == [("succeeded", "restore"), ("succeeded", "boot")]
    assert files_of(worker, "bases") == before


@pytest.mark.full
def test_a_worker_deletes_its_copies_of_what_was_removed_also_while_it_was_down(tmp_path):
    def holds(text):
        for path in files_of(worker, "parts"):
            with suppress(FileNotFoundError), path.open("rb") as file:
                if any(text in block for block in iter(partial(file.read, 1 << 20), b"")):
                    return True
        return False

    def frozen(fleet, word):
        box = fleet.sandbox(idle_timeout=0, **SMALL)
        box.exec(f"echo {word}-$((6 * 7)) | tee /file > /dev/shm/file")
        box.freeze()
        box.exec("true")  # which lays its memory out
        box.freeze()
        return box

    with Cluster(tmp_path, retention_every=0.2) as cluster:
        cluster.add_server()
        worker = cluster.add_worker()
        with cluster.client() as fleet:
            first, second = frozen(fleet, "first"), frozen(fleet, "second")
            snapshot = second.snapshot()
            assert holds(b"first-42")
            first.destroy()
            second.destroy()
            wait_until(lambda: not holds(b"first-42"), "the destroyed sandbox's parts to go")
            worker.stop()
            assert holds(b"second-42")
            fleet.remove_snapshot(snapshot.id)
        worker.start()
        wait_until(lambda: not holds(b"second-42"), "the removed snapshot's parts to go")
