"""Certificate authorities whose keys are derived from a seed, so that every host has the same ones."""

import hmac
import os
import ssl
from datetime import UTC, datetime
from ipaddress import IPv4Network

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

_ALWAYS = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
_NO_NAME, _NO_ADDRESS = x509.DNSName("invalid"), x509.IPAddress(IPv4Network("0.0.0.0/32"))
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


class Issuer:
    """Its key and name are derived from `seed` and `role`. Frozen guests hold both, so they cannot change."""

    def __init__(self, seed: bytes, role: str) -> None:
        number = int.from_bytes(hmac.digest(seed, f"sandfleet {role} authority 1".encode(), "sha256"))
        self._key = ec.derive_private_key((number >> 1) + 1, ec.SECP256R1())  # below the curve's order
        self._id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _named(f"Sandfleet {role} {self._id.digest.hex()[:16]}")

    def certificate(self) -> bytes:
        return self._sign(self._authority_builder().serial_number(1), _ALWAYS)

    def cross_sign(self, other: "Issuer", only: x509.DNSName | x509.IPAddress) -> bytes:
        """With this, whoever trusts us also trusts what `other` issues, for one name or network."""
        # A constraint binds only names of its own kind, so the other kind is given one that nothing has.
        rest = _NO_ADDRESS if isinstance(only, x509.DNSName) else _NO_NAME
        builder = other._authority_builder().serial_number(x509.random_serial_number())
        return self._sign(
            builder.add_extension(x509.NameConstraints([only, rest], None), critical=True), _ALWAYS
        )

    def issue(
        self,
        name: x509.DNSName | x509.IPAddress,
        usage: x509.ObjectIdentifier,
        valid: tuple[datetime, datetime] = _ALWAYS,
    ) -> bytes:
        """A new private key, followed by its certificate."""
        key = ec.generate_private_key(ec.SECP256R1())
        # Not the name itself, which may be too long, and which OpenSSL would hold against a constraint.
        subject = _named("Sandfleet endpoint")
        return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + self._sign(
            x509.CertificateBuilder(subject_name=subject, public_key=key.public_key())
            .serial_number(x509.random_serial_number())
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False),
            valid,
        )

    def _authority_builder(self) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder(subject_name=self._name, public_key=self._key.public_key())
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
            .add_extension(self._id, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder, valid: tuple[datetime, datetime]) -> bytes:
        return (
            builder.issuer_name(self._name)
            .not_valid_before(valid[0])
            .not_valid_after(valid[1])
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id), False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )


def load_chain(context: ssl.SSLContext, pem: bytes) -> None:
    """`ssl` reads only files, and a private key should reach no disk."""
    with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(pem)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
