import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from sandfleet_store.secrets.certificates import load_chain
from sandfleet_workers.network.gateway.authority import TenantAuthority

SEEDS = [b"first", b"second", b"third"]
# What release 0.1.0 gave guests for the first seed. Never change this.
RELEASED = """-----BEGIN CERTIFICATE-----
MIIBkDCCATagAwIBAgIBATAKBggqhkjOPQQDAjAtMSswKQYDVQQDDCJTYW5kZmxl
ZXQgZ2F0ZXdheSBlYTAwNmJkOWJmYzdmYTE0MCAXDTIwMDEwMTAwMDAwMFoYDzIx
MjAwMTAxMDAwMDAwWjAtMSswKQYDVQQDDCJTYW5kZmxlZXQgZ2F0ZXdheSBlYTAw
NmJkOWJmYzdmYTE0MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAELTEIuYEWLrIW
/aAw4HX3dUtKuOy9E2Gy4GWoG68E0NiDFDVLtsMWdSvuir4sAVF54twgLDGf/EBj
HjeFqpJor6NFMEMwEgYDVR0TAQH/BAgwBgEB/wIBADAOBgNVHQ8BAf8EBAMCAQYw
HQYDVR0OBBYEFOoAa9m/x/oUPnz7Z8MMg5t1FieNMAoGCCqGSM49BAMCA0gAMEUC
IQCw9yiIRYhnZuWMqV0KJGHffre46gpz5zWdHauycLKcRgIgD+SWvAQPXr6xhDtP
MkItFtiHnmF7OeFz3+NvsGx/DX0=
-----END CERTIFICATE-----
"""


def handshake(server, trusted, host):
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    client.load_verify_locations(cadata=trusted)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there, server_hostname=host), server.wrap_bio(there, back, server_side=True)
    for end in ends:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()


@pytest.mark.parametrize("host", ["api.test", "192.0.2.1", f"{'a' * 60}.{'b' * 60}.test"])
def test_a_process_trusts_the_gateway_whichever_authority_it_loaded(host):
    gateway = TenantAuthority(SEEDS[-1], SEEDS[:-1])
    for trusted in (RELEASED, *(TenantAuthority(seed).certificate().decode() for seed in SEEDS)):
        handshake(gateway.context(host), trusted, host)


@pytest.mark.parametrize("host", ["other.test", "192.0.2.1"])
def test_the_old_key_forges_no_other_host_for_the_new_authority(host):
    gateway = TenantAuthority(SEEDS[1], SEEDS[:1])
    seen = x509.load_pem_x509_certificates(gateway._chain("api.test"))[1].public_bytes(Encoding.PEM)
    for chain in (b"", seen):
        load_chain(
            forged := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), TenantAuthority(SEEDS[0])._chain(host) + chain
        )
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(forged, gateway.certificate().decode(), host)
