"""Which of the two distributions is installed: `sandfleet`, or only `sandfleet-client`.

Both hold the same `sandfleet` and `sandfleet_cli` packages, so either can be installed over the other.
"""

import importlib.util

from sandfleet import HostError, __version__

_DISTRIBUTIONS = ("sandfleet-client", "sandfleet")
_INSTALL = "`pip install git+URL`, with Sandfleet's repository and no #subdirectory"


def has_whole_product() -> bool:
    return importlib.util.find_spec("sandfleet_store") is not None


def require_whole_product(what: str, *, otherwise: str = "") -> None:
    from importlib.metadata import distributions  # slow to load

    if not has_whole_product():
        raise HostError(
            f"{what} needs all of Sandfleet, but only sandfleet-client is installed; "
            f"install it with {_INSTALL}{otherwise and f', or {otherwise}'}"
        )
    client, whole = ({each.version for each in distributions(name=name)} for name in _DISTRIBUTIONS)
    if __version__ in client and whole and __version__ not in whole:
        raise HostError(
            f"sandfleet-client {__version__} has replaced parts of sandfleet {whole.pop()}; "
            f"run `pip uninstall sandfleet sandfleet-client`, then {_INSTALL}"
        )
