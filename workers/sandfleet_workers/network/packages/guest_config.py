"""What points a guest's package managers at the cache."""

from collections.abc import Iterable

HOST = "packages.sandfleet.internal"
# npm has the root, since some of its versions drop a registry's path from a lock file's addresses.
# No npm name starts with an underscore.
PYPI = "/_pypi/"
APT = "/_apt/"

_INDEX = f"http://{HOST}{PYPI}simple/"
_VARIABLES = {
    "pypi": {
        "PIP_INDEX_URL": _INDEX,
        "PIP_TRUSTED_HOST": HOST,
        "PIP_DEFAULT_TIMEOUT": "120",  # longer than the cache's timeout, so that its error is the one shown
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_DEFAULT_INDEX": _INDEX,
    },
    "npm": {
        "npm_config_registry": f"http://{HOST}/",
        "npm_config_replace_registry_host": "always",
        # A lock file that is written in a guest must work outside it.
        "npm_config_omit_lockfile_registry_resolved": "true",
        "npm_config_audit": "false",
        "npm_config_update_notifier": "false",
    },
}
_FILES = {
    # For pip under sudo, which drops variables. pip reads it besides the image's own /etc/pip.conf.
    "pypi": {"/etc/xdg/pip/pip.conf": f"[global]\nindex-url = {_INDEX}\ntrusted-host = {HOST}\n"},
    # As a proxy, the cache serves an image's sources whichever mirror they name.
    "apt": {
        "/etc/apt/apt.conf.d/99sandfleet": (
            f'Acquire::http::Proxy "http://{HOST}/";\n'
            'Acquire::https::Proxy "DIRECT";\n'
            'Acquire::http::Timeout "120";\n'
            'Acquire::PDiffs "false";\n'  # a Release file does not list the patches
            'Acquire::Languages "none";\n'
        )
    },
}


def guest_variables(registries: Iterable[str]) -> dict[str, str]:
    return {name: value for each in registries for name, value in _VARIABLES.get(each, {}).items()}


def guest_files(registries: Iterable[str]) -> dict[str, bytes]:
    return {path: text.encode() for each in registries for path, text in _FILES.get(each, {}).items()}
