from sandfleet_templates.agent.boot.identity import initial_hosts, renamed_hosts


def entries(hosts):
    return [line.split() for line in hosts.decode().splitlines()]


def test_an_images_own_hosts_stay_but_cannot_make_localhost_ipv6():
    own = b"::1 localhost v6.test\r\n# 10.0.0.1 off.test\n\n127.0.0.1 localhost\n10.0.0.2 db.test # x"
    hosts = entries(initial_hosts(own))
    assert [line[0] for line in hosts if "localhost" in line] == ["127.0.0.1"]
    assert hosts[-3:] == [["127.0.1.1", "sandfleet"], ["::1", "v6.test"], ["10.0.0.2", "db.test"]]


def test_a_new_name_comes_first_and_the_other_lines_stay():
    assert renamed_hosts(b"a b\n127.0.1.1\told\nc d", b"new") == b"a b\n127.0.1.1\tnew old\nc d"
    assert renamed_hosts(b"a b", b"new") == renamed_hosts(b"a b\n", b"new") == b"a b\n127.0.1.1\tnew\n"
    assert entries(renamed_hosts(b"", b"new"))[0] == ["127.0.0.1", "localhost"]


def test_forks_of_forks_keep_only_the_latest_names():
    hosts = initial_hosts(b"")
    for number in range(100):
        hosts = renamed_hosts(hosts, b"sandfleet-%d" % number)
    assert entries(hosts)[-1] == ["127.0.1.1", *(f"sandfleet-{n}" for n in range(99, 83, -1)), "sandfleet"]
