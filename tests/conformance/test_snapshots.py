import time

from tests.support.cluster import SMALL
from tests.support.counter import COUNT, counts_on


def test_a_process_its_disk_and_the_clock_are_right_after_freezes(accel, fleet):
    with fleet.sandbox(idle_timeout=0, **SMALL) as box:
        counter = box.spawn(COUNT)
        word = counts_on(counter)
        for n in range(2):
            box.exec(f"echo {n} >> log")
            box.freeze()
            assert box.state == "frozen"
            before = time.time()
            assert before - 1 <= int(box.exec("date +%s").stdout) <= time.time() + 1
            assert counts_on(counter) == word
        assert (box.read("log"), box.status().accel) == (b"0\n1\n", accel)


def test_a_fork_has_its_parents_processes_and_its_own_disk_and_entropy(fleet):
    with fleet.sandbox(idle_timeout=0, **SMALL) as parent:
        counter = parent.spawn(COUNT)
        word = counts_on(counter)
        parent.write("file", b"both")
        [child] = parent.fork(1)
        with child:
            child.exec("echo ' and mine' >> file")
            assert (parent.read("file"), child.read("file")) == (b"both", b"both and mine\n")
            assert counts_on(counter) == counts_on(child.process(counter.id)) == word
            random = "head -c 16 /dev/urandom"
            assert parent.exec(random).stdout != child.exec(random).stdout
