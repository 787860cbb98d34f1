import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_store.runtime.registries import check_registries, path_pattern
from sandfleet_store.runtime.settings import Settings

SITE = {"url": "https://a.test", "files": ["{name}"]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"registries": {"npm": [SITE]}}, "built in"),
        ({"registries": {"a": [SITE, SITE]}}, "the same `url`"),
        ({"registries": {"a": [{"url": "https://a.test"}]}}, "needs `indexes` or `files`"),
        ({"registries": {"a": [SITE | {"url": "https://me:hunter2@a.test"}]}}, "a login goes in `upstream`"),
        ({"registries": {"a": [SITE | {"files": ["{crate}"]}]}}, "{crate}"),
        ({"registries": {"a": [SITE | {"images": True}]}}, "takes no path, `indexes` or `files`"),
        ({"registries": {"a": [{"url": "https://a.test/v2", "images": True}]}}, "takes no path"),
        (
            {"registries": {"a": [SITE, {"url": "https://b.test", "images": True}]}},
            "name of its own",
        ),
        ({"package_hosts": {"pip": ["a.test"]}}, "not one of pypi"),
        ({"package_hosts": {"npm": ["*"]}}, "not like HOST"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InvalidRequest) as raised:
        Settings.load(**settings)
    assert (cause in str(raised.value), "hunter2" in str(raised.value)) == (True, False)


def test_a_placeholder_that_comes_again_must_say_the_same():
    pattern = path_pattern("{name}/{name}-{version}.crate")
    assert pattern.fullmatch("a-b/a-b-1.0.crate").groupdict() == {"name": "a-b", "version": "1.0"}
    assert not pattern.fullmatch("allowed/denied-1.0.crate")


def test_only_a_registry_that_the_fleet_has_can_be_named():
    check_registries(["pypi", "cargo"], {"cargo": [SITE]})
    with pytest.raises(InvalidRequest, match="no registry 'crago'; did you mean 'cargo'"):
        check_registries(["crago"], {"cargo": [SITE]})
