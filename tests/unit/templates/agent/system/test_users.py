import pytest

from sandfleet_templates.agent.server import CallRefused
from sandfleet_templates.agent.system.users import GuestUser, parse, resolve

PASSWD = parse("# comment\nbroken:x:no:1::/:\nada:x:1000:100::/home/ada:/bin/sh\n", 6, slice(2, 4))
GROUPS = parse("users:x:100:\nops:x:9:bob,ada\nadams:x:8:adam\n", 4, slice(2, 3))


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ("ada", GuestUser(1000, 100, (9, 100), "/home/ada", "ada")),
        ("1000", GuestUser(1000, 100, (9, 100), "/home/ada", "ada")),
        ("ada:ops", GuestUser(1000, 9, (9,), "/home/ada", "ada")),
        ("ada:users", GuestUser(1000, 100, (100,), "/home/ada", "ada")),
        ("7:8", GuestUser(7, 8, (8,), "/")),
        ("7", GuestUser(7, 0, (0,), "/")),
        ("root", GuestUser(0, 0, (0,), "/root", "root")),
    ],
)
def test_a_user_is_a_name_or_a_number_with_an_optional_group(user, account):
    assert resolve(user, PASSWD, GROUPS) == account


@pytest.mark.parametrize(
    ("user", "groups"), [("ada", (8, 9, 77, 100)), ("ada:users", (8, 77, 100)), ("0", (0, 8, 77))]
)
def test_every_user_gets_the_groups_that_a_service_adds(user, groups):
    assert resolve(user, PASSWD, GROUPS, ["77", "adams"]).groups == groups


@pytest.mark.parametrize("user", ["eve", "broken", "ada:none", "", "-1", "4294967295"])
def test_an_unknown_user_or_group_is_refused(user):
    with pytest.raises(CallRefused, match="the image has no"):
        resolve(user, PASSWD, GROUPS)
