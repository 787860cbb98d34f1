"""Each version of a format has a sample, and what a later release wrote is not misread."""

import json

import pytest

from sandfleet import HostError
from sandfleet_workers.attempt.host_state import HostState
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.network.gateway.state import GatewayState
from sandfleet_workers.pool.template_versions import VersionDocument
from sandfleet_workers.sandbox.session.state import SessionState
from sandfleet_workers.snapshots.errors import SnapshotIncompatible
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from tests.compatibility.samples import RELEASES, read, written_today

NEWER = {"format": 999, "version": 999}


@pytest.mark.parametrize(("name", "version"), written_today().items())
def test_what_is_written_today_has_a_sample(name, version):
    sampled = [read(release, "formats.json").get(name) for release in RELEASES]
    assert version in sampled, f"no sample has {name} {version}: run `python -m tests.compatibility.freeze`"


@pytest.mark.parametrize(
    ("parse", "error", "says"),
    [
        pytest.param(
            lambda text: SnapshotManifest.parse(text, ""), SnapshotIncompatible, "999.*upgrade", id="manifest"
        ),
        pytest.param(lambda text: VersionDocument.parse("tools@1", text), HostError, "newer", id="template"),
        pytest.param(GatewayState.load, HostError, "newer", id="gateway"),
        # These lie behind a manifest, whose version rises with theirs, so no user sees their errors.
        pytest.param(HostState.model_validate_json, ValueError, "format", id="host"),
        pytest.param(SessionState.model_validate_json, ValueError, "version", id="session"),
        pytest.param(ChannelState.model_validate_json, ValueError, "version", id="channel"),
    ],
)
def test_a_newer_version_is_refused(parse, error, says):
    sound = {"digest": "d", "size": 1, "config": {}, "startup": {}}
    with pytest.raises(error, match=says):
        parse(json.dumps(sound | NEWER))


def test_the_manifest_gets_a_new_version_with_any_state_behind_it():
    inner = ("channel state", "gateway state", "guest protocol", "host state", "session state")
    known = [*(read(release, "formats.json") for release in RELEASES), written_today()]
    combinations = {(each["snapshot manifest"], *map(each.get, inner)) for each in known}
    assert len(combinations) == len({each["snapshot manifest"] for each in known})
