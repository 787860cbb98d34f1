"""What each tool is told. None is given another address for a registry, which it might record."""

import codecs

from sandfleet_templates.agent.boot.network import GATEWAY

ADDED = "/etc/sandfleet/ca.pem"
BUNDLE = "/etc/sandfleet/ca-bundle.pem"

_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
)
TRUST_VARIABLES = {**dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE), "NODE_EXTRA_CA_CERTS": ADDED}
SUDOERS = "/etc/sudoers.d/sandfleet-trust", f'Defaults env_keep += "{" ".join(TRUST_VARIABLES)}"\n'

VARIABLES = {
    "npm": {"npm_config_audit": "false", "npm_config_update_notifier": "false"},
}


def apt_config(bundle: str) -> str:
    """As a proxy, the cache serves an image's http:// sources whichever mirror they name."""
    return (
        f'Acquire::http::Proxy "http://{GATEWAY}/";\n'
        'Acquire::https::Proxy "DIRECT";\n'
        f'Acquire::https::CaInfo "{bundle}";\n'
        'Acquire::http::Timeout "120";\n'
        'Acquire::PDiffs "false";\n'  # a Release file does not list the patches
        'Acquire::Languages "none";\n'
    )


# The timeouts are longer than the cache's, so that its error is the one shown.
FILES = {
    # pip reads it besides the image's own /etc/pip.conf.
    "pypi": {
        "/etc/xdg/pip/pip.conf": (
            f"[global]\ncert = {BUNDLE}\ntimeout = 120\ndisable-pip-version-check = true\n"
        )
    },
    # Yarn 1 also counts the time that it spends unpacking. Later ones would refuse a variable for this.
    "npm": {"/etc/yarn/config": "# Added by sandfleet\n--network-timeout 600000\n"},
    "apt": {"/etc/apt/apt.conf.d/99sandfleet": apt_config(BUNDLE)},
}


# Most builds of Node have authorities built in. npm's file is beneath the prefix that Node was installed to.
NPMRC = ("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc")
_CAFILE = f"cafile={BUNDLE}\n".encode()


def npmrc_with_trust(config: bytes) -> bytes:
    """The image may have this file too. Of two lines for one key, npm heeds the later."""
    rest = config.removeprefix(codecs.BOM_UTF8)
    return config[: len(config) - len(rest)] + _CAFILE + npmrc_without_trust(rest)


def npmrc_without_trust(config: bytes) -> bytes:
    return config.replace(_CAFILE, b"")
