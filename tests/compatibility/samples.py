"""What each release stored, in `stored/RELEASE/`. `freeze.py` makes a folder, and nothing changes it."""

import base64
import json
import zlib
from pathlib import Path

from sandfleet_cli.batch import results
from sandfleet_scheduler.api.visitors import signed_links
from sandfleet_scheduler.e2b.templates.marks import Marks
from sandfleet_store import log_format
from sandfleet_store.audit import trail
from sandfleet_store.backup import file as backup_file
from sandfleet_store.chunks import chunk_list, pack
from sandfleet_store.ledger import connection
from sandfleet_store.objects import open_store
from sandfleet_store.secrets import cipher
from sandfleet_store.secrets.keys import Keyring
from sandfleet_store.usage import segments
from sandfleet_templates.agent import link
from sandfleet_workers.attempt.host_state import HostState
from sandfleet_workers.fleet_builds.transfer import SharedBuildDocument
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.network.gateway.state import GatewayState
from sandfleet_workers.pool import template_versions
from sandfleet_workers.sandbox.session.state import SessionState
from sandfleet_workers.snapshots import manifest
from sandfleet_workers.snapshots.kept_disk import DiskRecord
from sandfleet_workers.vm.formats import sparse
from sandfleet_workers.volumes import version as volume_version

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(folder.name for folder in STORED.glob("*/"))
FLEET_KEY = "the key of the fleet that made the samples"
# So that neither the fleet that makes the samples nor one that opens them lets anything expire.
FOR_EVER = 200 * 365 * 86400
_PASSING = ("waiting", "ledger_bytes", "stored_bytes")
_PERIODS = (
    "archive_after keep_jobs keep_uploads keep_snapshots keep_parts keep_audit keep_workers resume_within "
    "keep_usage"
)
SETTINGS = {"fleet_key": FLEET_KEY, "claim_within": "1h", **dict.fromkeys(_PERIODS.split(), FOR_EVER)}


def written_today():
    """The version of each format that this code writes."""
    return {
        "audit trail": trail.FORMAT,
        "backup": backup_file._FORMAT,
        "batch marker": results._MARKER_FORMAT,
        "chunk list": chunk_list._MAGIC.decode(),
        "chunk pack": pack.MAGIC.decode(),
        "artifact link": signed_links._FORMAT,
        "E2B marks": Marks().format,
        "kept disk": DiskRecord.model_fields["format"].default,
        "shared build": SharedBuildDocument(parts={}).format,
        "usage segment": segments.FORMAT,
        "volume version": volume_version.FORMAT,
        "channel state": ChannelState().version,
        "encrypted part": cipher._MAGIC.decode(),
        "gateway state": GatewayState().format,
        "guest protocol": link.VERSION,
        "host state": HostState().format,
        "ledger": connection.FORMAT,
        "log": log_format.segment_key("", 0).partition("/")[0],
        "packed part": sparse._MAGIC.decode(),
        "sealed value": Keyring((bytes(32),)).seal(b"", "").partition(".")[0],
        "session state": SessionState().version,
        "snapshot manifest": manifest.FORMAT,
        "template version": template_versions.VersionDocument.model_fields["format"].default,
    }


def to_json(value):
    """Bytes stay readable where they are short text."""
    if isinstance(value, dict):
        return {name.decode(): to_json(each) for name, each in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if not isinstance(value, bytes):
        return value
    if len(value) < 16_000 and value.isascii() and value.decode().replace("\n", "").isprintable():
        return value.decode()
    return {"zlib": base64.b64encode(zlib.compress(value, 9)).decode()}


def to_bytes(value):
    return value.encode() if isinstance(value, str) else zlib.decompress(base64.b64decode(value["zlib"]))


def write_table(path, table):
    """A JSON object with one entry on each line."""
    entries = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in table.items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def read(release, name):
    return json.loads((STORED / release / name).read_text())


def dump_ledger(redis):
    """Without times to live. Celery's queues are left out, as the ledger sends again what is lost."""
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "set": lambda key: sorted(redis.smembers(key)),
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
        "stream": redis.xrange,
    }
    kinds = {key.decode(): redis.type(key).decode() for key in sorted(redis.keys("sf:*"))}
    return {key: [kind, to_json(readers[kind](key))] for key, kind in kinds.items()}


def load_ledger(redis, dump):
    change = redis.pipeline()
    for key, (kind, value) in dump.items():
        match kind:
            case "string":
                change.set(key, to_bytes(value))
            case "hash":
                change.hset(key, mapping={name: to_bytes(each) for name, each in value.items()})
            case "set":
                change.sadd(key, *map(to_bytes, value))
            case "list":
                change.rpush(key, *map(to_bytes, value))
            case "zset":
                change.zadd(key, {to_bytes(member): score for member, score in value})
            case "stream":
                for entry, fields in value:
                    change.xadd(key, {name: to_bytes(each) for name, each in fields.items()}, entry)
    change.execute()


def answer(response):
    """The body of a GET, without what depends on the moment."""
    assert response.status_code == 200, f"{response.url}: {response.text}"

    def parse(text):
        return json.loads(
            text, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in _PASSING}
        )

    kind = response.headers["content-type"]
    if kind == "application/json":
        return parse(response.text)
    return [parse(line) for line in response.iter_lines()] if "json" in kind else to_json(response.content)


def known_part(today, then):
    """`today` without the fields that were added since `then`, to be compared with it."""
    if isinstance(today, dict) and isinstance(then, dict):
        return {name: known_part(today[name], then[name]) for name in today if name in then}
    if isinstance(today, list) and isinstance(then, list) and len(today) == len(then):
        return list(map(known_part, today, then))
    return today


async def filled_store(release, folder):
    store = open_store(folder.as_uri())
    for key, content in read(release, "objects.json").items():
        await store.put_bytes(key, to_bytes(content))
    return store


def parse_whole(model, text):
    """Nothing that was stored may be lost by reading it."""
    state = model.model_validate_json(text)
    stored = {name: value for name, value in json.loads(text).items() if name not in ("format", "version")}
    assert known_part(json.loads(state.model_dump_json()), stored) == stored
    return state
