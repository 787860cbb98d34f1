from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu import Connection

from sandfleet.errors import InvalidRequest
from sandfleet_store.runtime.redis_url import broker_settings, connect, redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://cache.test", "redis://cache.test:6379/0"),
        ("redis://:hunter@2:#@cache.test:1/2", "redis://:***@cache.test:1/2"),
        ("rediss://me:hunter@[::1]?db=4", "rediss://me:***@[::1]:6379/4"),
        ("unix://:hunter@/run/a b%40/redis.sock?db=2", "unix://:***@/run/a b@/redis.sock?db=2"),
        (
            "sentinel://:hunter@a.test,b.test:1/main/3?sentinel_password=hunter&tls=true",
            "sentinel://:***@a.test:26379,b.test:1/main/3",
        ),
    ],
)
def test_a_redacted_url_shows_the_place_and_no_password(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("", "must start with"),
        ("http://:hunter@cache.test", "must start with"),
        ("redis://:hunter@", "host or host:port"),
        ("redis://:hunter@cache.test:99999", "port"),
        ("redis://:hunter@a.test,b.test", "host or host:port"),
        ("redis://hunter@cache.test", "colon"),
        ("redis://:hunter/2@cache.test", "database"),
        ("redis://:hunter?2@cache.test", "options"),
        ("redis://cache.test?password=hunter", "options"),
        ("redis://cache.test?ssl_ca_certs=/ca.pem", "options"),
        ("rediss://cache.test?ssl_cert_reqs=none", "options"),
        ("rediss://cache.test?ssl_keyfile=/key.pem", "needs ssl_certfile"),
        ("rediss://:hunter@cache.test?ssl_ca_certs=/absent.pem", "Cannot read /absent.pem"),
        ("unix://relative/redis.sock", "absolute"),
        ("unix://", "needs a socket"),
        ("sentinel://:hunter@a.test", "master's name"),
        ("sentinel://me:1/hunter@a.test", "master's name"),
        ("sentinel://a.test/main?tls=maybe", "true or false"),
        ("sentinel://a.test/main?ssl_ca_certs=/ca.pem", "tls=true"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, problem):
    for use in (connect, broker_settings):
        with pytest.raises(InvalidRequest, match=problem) as caught:
            use(url)
        assert "hunter" not in str(caught.value)
    assert "hunter" not in redact(url)


@given(st.text(min_size=1), st.sampled_from(["redis://:{}@a.test", "sentinel://:{}@a.test,b.test/main"]))
def test_any_escaped_password_reaches_both_clients(password, template):
    url = template.format(quote(password, safe=""))
    assert connect(url).connection_pool.connection_kwargs["password"] == password
    assert Connection(broker_settings(url)["broker_url"]).password == password


def test_a_plus_in_the_sentinel_password_stays_a_plus():
    options = broker_settings("sentinel://a.test/main?sentinel_password=a+b=")["broker_transport_options"]
    assert options["sentinel_kwargs"]["password"] == "a+b="
