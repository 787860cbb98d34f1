"""Mutual TLS between servers and workers, under an authority derived from the keyring's newest key.

Both fleet keys of a rotation open the same keyring, so restarts in any order change nothing here, and
`key rotate` shuts the old one out at once. The certificates do not expire, so clocks need not agree.
"""

import hashlib
import ssl

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from ..secrets.certificates import Issuer, load_chain
from ..secrets.keys import Keyring

DOMAIN = ".sandfleet.invalid"
TOKEN_HEADER = "sandfleet-attempt"
REFRESH_EVERY = 1.0  # how long either side may take to notice a rotation


def worker_host(name: str) -> str:
    """The name in a worker's certificate. Its own name need not be a valid host name."""
    return f"worker-{hashlib.sha256(name.encode()).hexdigest()[:32]}{DOMAIN}"


def authority_seed(keyring: Keyring) -> bytes:
    return keyring.derive("traffic between servers and workers", keyring.newest)


def server_context(seed: bytes) -> ssl.SSLContext:
    """The context with which a server calls workers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return _with_certificate(context, seed, f"server{DOMAIN}", ExtendedKeyUsageOID.CLIENT_AUTH)


def worker_context(seed: bytes, name: str) -> ssl.SSLContext:
    """A caller may show no certificate, as a health check does. One that it shows must be a server's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_OPTIONAL
    context.num_tickets = 0
    return _with_certificate(context, seed, worker_host(name), ExtendedKeyUsageOID.SERVER_AUTH)


def _with_certificate(
    context: ssl.SSLContext, seed: bytes, host: str, usage: x509.ObjectIdentifier
) -> ssl.SSLContext:
    issuer = Issuer(seed, "fleet")
    context.load_verify_locations(cadata=issuer.certificate().decode())
    load_chain(context, issuer.issue(x509.DNSName(host), usage))
    return context
