"""A tenant's certificate authority, with which the gateway serves as registries and as secrets' hosts."""

import ipaddress
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import pairwise

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from sandfleet_store.secrets.certificates import Issuer, load_chain

from .name_service import is_name

_MOST_CONTEXTS = 32


class TenantAuthority:
    """Its key and name follow from the seed, so a guest frozen on one host trusts the gateway of another.

    A key rotation changes the seed. The guest's files then get the new authority alone, but its running
    processes may have loaded any of the `earlier` ones, oldest first. So the oldest signs for a host, and
    each later one cross-signs the one before, for that host only.
    """

    def __init__(self, seed: bytes, earlier: Sequence[bytes] = ()) -> None:
        self._issuers = [Issuer(each, "gateway") for each in (*earlier, seed)]
        self.context = lru_cache(_MOST_CONTEXTS)(self._new_context)

    def certificate(self) -> bytes:
        return self._issuers[-1].certificate()

    def _new_context(self, host: str) -> ssl.SSLContext:
        """To serve as `host`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        load_chain(context, self._chain(host))
        return context

    def _chain(self, host: str) -> bytes:
        now = datetime.now(UTC)
        name = x509.DNSName(host) if is_name(host) else x509.IPAddress(ipaddress.ip_address(host))
        only = name if is_name(host) else x509.IPAddress(ipaddress.ip_network(host))
        valid = now - timedelta(days=1), now + timedelta(days=365)
        own = self._issuers[0].issue(name, ExtendedKeyUsageOID.SERVER_AUTH, valid)
        return own + b"".join(newer.cross_sign(older, only) for older, newer in pairwise(self._issuers))
