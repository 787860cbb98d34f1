import os
from ipaddress import ip_network

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.local import config
from sandfleet_store.runtime.settings import Settings


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SANDFLEET_")]:
        monkeypatch.delenv(name)
    path = tmp_path / "config.toml"
    path.touch()
    monkeypatch.setenv("SANDFLEET_CONFIG", str(path))
    return path


def refusal(**flags):
    with pytest.raises(InvalidRequest) as caught:
        Settings.load(**flags)
    return str(caught.value)


def test_flags_beat_variables_which_beat_the_file(file, monkeypatch):
    file.write_text("slots = 1\ncpus = 1\nmemory = '1G'\ndisk = '1G'")
    for name, value in {"SLOTS": "2", "CPUS": "2", "DISK": ""}.items():
        monkeypatch.setenv(f"SANDFLEET_{name}", value)
    settings = Settings.load(slots=3, cpus=None)
    assert (settings.slots, settings.cpus, settings.memory, settings.disk) == (3, 2, 1024, 1024)


def test_the_sdk_shares_the_file(file, monkeypatch):
    file.write_text("url = 'http://file.test'\ntoken = 'from-file'\nslots = 2")
    monkeypatch.setenv("SANDFLEET_URL", "http://variable.test")
    assert (config.setting("url"), config.setting("token")) == ("http://variable.test", "from-file")
    assert Settings.load().slots == 2


def test_a_list_is_commas_in_a_variable_and_an_array_in_the_file(file, monkeypatch):
    file.write_text("webhook_retries = [1, '2m']")
    monkeypatch.setenv("SANDFLEET_WEBHOOK_ALLOW", "10.0.0.0/8, ::1")
    settings = Settings.load()
    assert settings.webhook_retries == [1, 120]
    assert settings.webhook_allow == [ip_network("10.0.0.0/8"), ip_network("::1/128")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_file_may_come_from_any_editor(file, encoding):
    file.write_bytes("slots = 2\r\ncpus = 3\r\n".encode(encoding))
    assert Settings.load().cpus == 3


def test_a_bad_value_is_named_as_it_was_given(file, monkeypatch):
    file.write_text("max_log = 'lots'")
    assert refusal().startswith("max_log in the settings file: 'lots' is not a size")
    monkeypatch.setenv("SANDFLEET_MAX_LOG", "0")
    assert refusal().startswith("SANDFLEET_MAX_LOG: ")
    assert "--listen: '8700' is not like HOST:PORT" in refusal(worker_listen="8700")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("slot = 2", "unknown setting 'slot'; did you mean 'slots'?"),
        ("slots = ", "is not valid TOML"),
        ("slots = true", "must be a number"),
        ("listen = 'host:65536'", "is not like HOST:PORT"),
        ("tls_cert = 'cert.pem'", "tls_cert and tls_key go together"),
        ("fleet_key = 'hunter2'", "32 characters or more"),
    ],
)
def test_a_mistake_in_the_file_is_named(file, text, says):
    file.write_text(text)
    assert says in refusal()
    assert "hunter2" not in refusal()


def test_a_named_file_must_exist(file):
    file.unlink()
    assert f"cannot read {file}" in refusal()


def test_a_missing_setting_names_its_variable():
    with pytest.raises(InvalidRequest, match="SANDFLEET_REDIS_URL is not set"):
        Settings.load().need("redis_url")


def test_printing_the_settings_shows_no_secret():
    settings = Settings.load(redis_url="redis://:hunter2@redis.test", fleet_key="hunter2" * 5)
    assert "hunter2" not in repr(settings)
    assert settings.need("fleet_key") == "hunter2" * 5


def test_a_user_with_no_home_and_no_name_has_settings(monkeypatch, tmp_path):
    for name in ("HOME", "SANDFLEET_CONFIG", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("SANDFLEET_HOME", str(tmp_path))
    assert Settings.load().home == config.home() == tmp_path
    assert config.cache().is_absolute()
