import queue

from sandfleet_templates.progress import PackageCounter, heartbeat


def test_a_long_step_is_repeated_with_its_age():
    lines = queue.SimpleQueue()
    with heartbeat(lines.put, seconds=0.01) as report:
        report("Thinking")
        seen = [lines.get(timeout=60), lines.get(timeout=60)]
    assert any(line.startswith("Thinking (") and line.endswith(" s)") for line in seen)


def test_packages_are_counted_but_package_lists_are_not():
    lines = []
    counter = PackageCounter(lines.append)
    for line in [
        "Get:1 http://mirror.test/debian bookworm InRelease",
        "0 upgraded, 2 newly installed, 0 to remove and 0 not upgraded.",
        "Get:1 http://mirror.test/debian bookworm/main a",
        "Get:2 http://mirror.test/debian bookworm/main b",
        "Setting up a (1.0) ...",
    ]:
        counter.feed(line)
    assert lines == [
        "Downloading packages: 1 of 2",
        "Downloading packages: 2 of 2",
        "Setting up packages: 1 of 2",
    ]
