"""A tenant's certificate authority, which vouches for the gateway as the hosts of brokered secrets."""

import hmac
import ipaddress
import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from .names import is_name

_MOST_CONTEXTS = 32
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


class Authority:
    """Its key and name follow from the seed, so a guest frozen on one host trusts the gateway of another."""

    def __init__(self, seed: bytes) -> None:
        number = int.from_bytes(hmac.digest(seed, b"sandfleet gateway authority 1", "sha256"))
        self._key = ec.derive_private_key((number >> 1) + 1, ec.SECP256R1())  # below the curve's order
        self._id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _named(f"Sandfleet gateway {self._id.digest.hex()[:16]}")
        self._contexts: dict[str, ssl.SSLContext] = {}

    def certificate(self) -> bytes:
        return self._sign(
            x509.CertificateBuilder(subject_name=self._name, public_key=self._key.public_key())
            .serial_number(1)
            .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(2120, 1, 1, tzinfo=UTC))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
            .add_extension(self._id, critical=False)
        )

    def context(self, host: str) -> ssl.SSLContext:
        """To serve as `host`."""
        if host not in self._contexts:
            if len(self._contexts) >= _MOST_CONTEXTS:
                del self._contexts[next(iter(self._contexts))]
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` reads only files
                file.write(self._issue(host))
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._contexts[host] = context
        return self._contexts[host]

    def _issue(self, host: str) -> bytes:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        name = x509.DNSName(host) if is_name(host) else x509.IPAddress(ipaddress.ip_address(host))
        issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id)
        return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + self._sign(
            x509.CertificateBuilder(subject_name=_named(host[-64:]), public_key=key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
        )

    def _sign(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.issuer_name(self._name).sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)
