"""What a guest's stores of certificates hold with the gateway's trust, and once it is withdrawn."""

import io
import shutil
import subprocess
import tarfile

import pytest
import trustme

from sandfleet.models.spec.network import Network
from sandfleet_workers.guest import GuestError
from sandfleet_workers.network.gateway.authority import TenantAuthority
from sandfleet_workers.network.guest_setup import GuestSetup
from sandfleet_workers.network.guest_setup.certificates import hashed_name, keystore_with

OURS, EARLIER = (TenantAuthority(seed).certificate() for seed in (b"now", b"before"))
THEIRS = trustme.CA().cert_pem.bytes()
DEBIAN = "etc/ssl/certs/ca-certificates.crt"
RED_HAT = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
ANCHOR = "usr/local/share/ca-certificates/sandfleet.crt"
# The bundle, a link to it, and the file from which the system's tools would take an added authority.
LAYOUTS = {
    "debian": (DEBIAN, None, ANCHOR),
    "alpine": (DEBIAN, "etc/ssl/cert.pem", ANCHOR),
    "red hat": (RED_HAT, "etc/pki/tls/certs/ca-bundle.crt", "etc/pki/ca-trust/source/anchors/sandfleet.crt"),
}


class FolderGuest:
    """An image without a shell."""

    def __init__(self, root):
        self.root = root

    def put(self, path, content):
        (file := self.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)

    def get(self, path):
        return (self.root / path.lstrip("/")).read_bytes()

    def files(self, without=()):
        found = {f"/{each.relative_to(self.root)}" for each in self.root.rglob("*") if each.is_file()}
        return {path: self.get(path) for path in found - set(without)}

    async def read_file(self, _, path):
        try:
            yield self.get(path)
        except OSError as error:
            raise GuestError(str(error)) from None

    async def write_file(self, _, path, chunks, keep_mode):
        self.put(path, b"".join([chunk async for chunk in chunks]))

    async def unpack(self, _, path, chunks):
        with tarfile.open(fileobj=io.BytesIO(b"".join([chunk async for chunk in chunks]))) as archive:
            for member in archive:
                if member.isfile():
                    (self.root / member.name).unlink(missing_ok=True)
                    self.put(member.name, archive.extractfile(member).read())

    async def spawn(self, *_, **__):
        return self

    def output(self):
        return self.read_file(None, "/bin/sh")

    def close(self):
        pass


def setup(authority=OURS, **network):
    return GuestSetup(Network(packages=["pypi", "npm", "apt"], **network), authority, b"")


@pytest.fixture
def guest(tmp_path):
    return FolderGuest(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_each_layout_trusts_the_present_authority_once_and_keeps_its_own(guest, layout):
    bundle, link, anchor = LAYOUTS[layout]
    guest.put(bundle, THEIRS)
    if link:
        (guest.root / link).parent.mkdir(parents=True, exist_ok=True)
        (guest.root / link).symlink_to(guest.root / bundle)
    await setup(EARLIER).apply(guest)
    await (present := setup()).apply(guest)
    assert [guest.get(link or bundle).count(each) for each in (OURS, EARLIER, THEIRS)] == [1, 0, 1]
    assert guest.get(anchor) == OURS
    assert guest.files(without=await present.withdraw(guest)) == {}
    assert guest.get(bundle) == THEIRS


async def test_an_image_without_a_store_gets_one(guest):
    await setup().apply(guest)
    assert OURS in guest.get(DEBIAN)


@pytest.mark.parametrize(("allow", "expected"), [([], OURS), (["a.test"], OURS + THEIRS)])
async def test_the_variables_bundle_has_the_images_authorities_only_where_they_are_of_use(
    guest, allow, expected
):
    guest.put(DEBIAN, THEIRS)
    await (applied := setup(allow=allow)).apply(guest)
    assert guest.get(applied.variables()["SSL_CERT_FILE"]) == expected


async def test_what_a_step_changed_in_those_files_stays_and_the_trust_does_not(guest):
    guest.put("etc/npmrc", b"\xef\xbb\xbffund=false\r\n")
    await (applied := setup()).apply(guest)
    assert guest.get("etc/npmrc").startswith(b"\xef\xbb\xbfcafile=")
    guest.put("etc/npmrc", guest.get("etc/npmrc") + b"color=false\n")
    guest.put(DEBIAN, THEIRS + OURS)  # as update-ca-certificates writes it
    assert guest.files(without=await applied.withdraw(guest)) == {
        "/etc/npmrc": b"\xef\xbb\xbffund=false\r\ncolor=false\n",
        f"/{DEBIAN}": THEIRS,
    }


async def test_a_guest_that_needs_no_trust_is_not_touched():
    nothing = GuestSetup(Network(allow=["a.test"]), b"", b"")
    assert (await nothing.apply(None), await nothing.withdraw(None), nothing.variables()) == (None, [], {})


@pytest.mark.skipif(not shutil.which("openssl"), reason="this host has no openssl")
def test_openssl_looks_for_the_authority_under_its_hashed_name():
    told = subprocess.check_output(["openssl", "x509", "-noout", "-subject_hash"], input=OURS)
    assert hashed_name(OURS) == f"{told.decode().strip()}.0"


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("keytool"), reason="this host has no Java")
def test_java_reads_the_keystore_with_the_authority_and_it_can_be_taken_out(tmp_path):
    store = tmp_path / "cacerts"
    keytool = ["keytool", "-keystore", store, "-storetype", "JKS", "-storepass", "changeit"]
    subprocess.run([*keytool, "-importcert", "-noprompt", "-alias", "theirs"], input=THEIRS, check=True)
    original = store.read_bytes()
    store.write_bytes(keystore_with(OURS, keystore_with(EARLIER, original)))
    listed = subprocess.check_output([*keytool, "-list", "-rfc"]).replace(b"\r", b"")
    assert [each in listed for each in (OURS, EARLIER, THEIRS)] == [True, False, True]
    assert keystore_with(b"", store.read_bytes()) == original
    assert keystore_with(OURS, original[:-1]) == original[:-1]


async def test_a_later_stage_that_goes_to_the_registries_itself_loses_the_caches_settings(guest):
    await setup().apply(guest)
    await GuestSetup(Network(allow=["*"]), b"", b"").apply(guest, from_snapshot=True)
    paths = ("etc/xdg/pip/pip.conf", "etc/apt/apt.conf.d/99sandfleet")
    assert [guest.get(path) for path in paths] == [b"", b""]
    guest.put(paths[0], own := b"[global]\nretries = 1\n")
    await GuestSetup(Network(allow=["*"]), b"", b"").apply(guest, from_snapshot=True)
    assert guest.get(paths[0]) == own


@pytest.mark.parametrize("network", [Network(), Network(allow=["*"])])
async def test_a_sandbox_that_loses_the_cache_trusts_only_what_its_image_does(guest, network):
    guest.put(DEBIAN, THEIRS)
    guest.put("etc/npmrc", b"fund=false\n")
    await (earlier := setup()).apply(guest)
    await GuestSetup(network, b"", b"").apply(guest, changed=True)
    assert not [path for path, content in guest.files().items() if OURS in content]
    assert (guest.get("etc/npmrc"), guest.get("etc/apt/apt.conf.d/99sandfleet")) == (b"fund=false\n", b"")
    assert guest.get(earlier.variables()["SSL_CERT_FILE"]) == THEIRS, "a running process has that variable"
