"""Where settings come from: variables, then a TOML file. The SDK needs only the few that are read here."""

import os
import tomllib
from pathlib import Path
from typing import Any

from ...errors import InvalidRequest
from .textfile import invisible_cause, read_text

PREFIX = "SANDFLEET_"


def _xdg(variable: str, fallback: str) -> Path:
    value = os.environ.get(variable, "")
    return (Path(value) if os.path.isabs(value) else _user_home() / fallback) / "sandfleet"


def _user_home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # no HOME and no entry in /etc/passwd, as under systemd's DynamicUser
        return Path("/")


def config_file() -> Path | None:
    if named := os.environ.get(PREFIX + "CONFIG"):
        return Path(named).expanduser()
    usual = (_xdg("XDG_CONFIG_HOME", ".config") / "config.toml", Path("/etc/sandfleet/config.toml"))
    return next((path for path in usual if os.access(path, os.R_OK)), None)


def file_settings() -> dict[str, Any]:
    path = config_file()
    if path is None:
        return {}
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}{invisible_cause(text)}") from None


def setting(name: str) -> str | None:
    """One text setting. An empty variable counts as unset."""
    value = os.environ.get(PREFIX + name.upper()) or file_settings().get(name)
    if value is not None and not isinstance(value, str):
        raise InvalidRequest(f"{config_file()}: `{name}` must be text in quotes")
    return value or None


def _folder(name: str, default: Path) -> Path:
    value = setting(name)
    return (Path(value).expanduser() if value else default).resolve()


def home() -> Path:
    return _folder("home", _xdg("XDG_STATE_HOME", ".local/state"))


def cache() -> Path:
    return _folder("cache", _xdg("XDG_CACHE_HOME", ".cache"))
