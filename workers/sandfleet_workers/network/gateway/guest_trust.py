"""The files and variables with which a guest's programs trust the gateway."""

from contextlib import aclosing, suppress
from pathlib import Path
from typing import get_args

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from sandfleet.errors import HostError
from sandfleet.models.network import Registry

from ...guest import Guest, GuestContext, GuestError
from ..packages import guest_files

ROOT = GuestContext("/", "0:0")
_ADDED = "/etc/sandfleet/ca.pem"
_BUNDLE = "/etc/sandfleet/ca-bundle.pem"
_IMAGE_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_LARGEST_BUNDLE = 2 * 2**20
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
)
TRUST_VARIABLES = {**dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE), "NODE_EXTRA_CA_CERTS": _ADDED}
FILES = (_ADDED, _BUNDLE, *guest_files(get_args(Registry)))  # all that a gateway may write in a guest


def certificates_in(file: Path) -> bytes:
    """Nothing else: such a file may hold a key too."""
    try:
        found = x509.load_pem_x509_certificates(file.read_bytes())
    except (OSError, ValueError) as error:
        raise HostError(f"SANDFLEET_EGRESS_CA_FILE: no certificates in {file}: {error}") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in found)


async def trust_files(guest: Guest, added: bytes) -> dict[str, bytes]:
    """Most programs take one bundle in place of their own, so it has the image's authorities too."""
    return {_ADDED: added, _BUNDLE: added + await _image_bundle(guest)}


async def _image_bundle(guest: Guest) -> bytes:
    for path in _IMAGE_BUNDLES:
        content = bytearray()
        with suppress(GuestError):
            async with aclosing(guest.read_file(ROOT, path)) as chunks:
                async for chunk in chunks:
                    content += chunk
                    if len(content) > _LARGEST_BUNDLE:
                        break
                else:
                    return bytes(content)
    return Path(certifi.where()).read_bytes()
