"""Put the gateway's authority into a system's stores of certificates, and take it out again."""

import base64
import binascii
import hashlib
import re
import struct
from io import BytesIO
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from sandfleet.errors import HostError

_GATEWAY = b"Sandfleet gateway "  # how the name of any tenant's authority begins
_BEGIN, _END = b"# Added by Sandfleet\n", b"# End of what Sandfleet added\n"
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----\n?")
_JKS_HEAD = struct.pack(">II", 0xFEEDFEED, 2)
_JKS_TRUSTED = (2).to_bytes(4)
# A keystore ends in a digest of Java's default password, this constant of the format, and its content.
_JKS_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def certificates_in(file: Path) -> bytes:
    """Nothing else: such a file may hold a key too."""
    try:
        found = x509.load_pem_x509_certificates(file.read_bytes())
    except (OSError, ValueError) as error:
        raise HostError(f"SANDFLEET_EGRESS_CA_FILE: no certificates in {file}: {error}") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in found)


def hashed_name(authority: bytes) -> str:
    """The name under which OpenSSL looks for it in a folder. Its subject must be one common name."""
    [attribute] = x509.load_pem_x509_certificate(authority).subject
    canonical = x509.Name([x509.NameAttribute(attribute.oid, str(attribute.value).lower())]).public_bytes()
    digest = hashlib.sha1(canonical[2:], usedforsecurity=False).digest()  # without the outer sequence
    return f"{int.from_bytes(digest[:4], 'little'):08x}.0"


def bundle_with(added: bytes, bundle: bytes) -> bytes:
    """`bundle` with `added` in place of whatever a gateway had added before."""
    before, begun, rest = bundle.partition(_BEGIN)
    if begun and _END in rest:
        bundle = before + rest.partition(_END)[2]
    bundle = _PEM.sub(lambda found: b"" if _is_gateways(found[1]) else found[0], bundle)
    return _BEGIN + added + _END + bundle if added else bundle


def _is_gateways(encoded: bytes) -> bool:
    try:
        return _GATEWAY in base64.b64decode(encoded)
    except binascii.Error:
        return False


def keystore_with(authority: bytes, keystore: bytes) -> bytes:
    """Likewise for Java's JKS file. One of another format, or with another password, stays as it is."""
    body, digest = keystore[:-20], keystore[-20:]
    if not body.startswith(_JKS_HEAD) or _jks_digest(body) != digest:
        return keystore
    source, entries = BytesIO(body[12:]), []
    while kind := source.read(4):
        if kind != _JKS_TRUSTED:
            return keystore
        start = source.tell() - 4
        for fixed, width in ((0, 2), (8, 2), (0, 4)):  # the alias; the date and the type; the certificate
            source.read(fixed)
            source.read(int.from_bytes(source.read(width)))
        if _GATEWAY not in (entry := body[12 + start : 12 + source.tell()]):
            entries.append(entry)
    if authority:
        der = x509.load_pem_x509_certificate(authority).public_bytes(Encoding.DER)
        entries.append(
            _JKS_TRUSTED + struct.pack(">H9sQH5sI", 9, b"sandfleet", 0, 5, b"X.509", len(der)) + der
        )
    body = _JKS_HEAD + len(entries).to_bytes(4) + b"".join(entries)
    return body + _jks_digest(body)


def _jks_digest(body: bytes) -> bytes:
    return hashlib.sha1(_JKS_SALT + body, usedforsecurity=False).digest()
