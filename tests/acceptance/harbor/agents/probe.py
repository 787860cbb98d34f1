"""An agent that tries the calls of its environment, and writes down what it saw. Harbor's Python runs it."""

import json
from pathlib import Path

from harbor.agents.nop import NopAgent


class Probe(NopAgent):
    async def run(self, instruction, environment, context):
        async def out(command, **options):
            return (await environment.exec(command, **options)).stdout.strip()

        async def error(call):
            try:
                await call
            except Exception as error:
                return type(error).__name__
            return None

        (local := Path("local")).mkdir()
        (local / "tool").write_bytes(bytes(range(256)))
        (local / "tool").chmod(0o750)
        (local / "link").symlink_to("tool")
        (local / "empty").mkdir()
        await environment.upload_dir(local, "/new/folder")
        await environment.upload_file(local / "tool", "/tmp")
        await environment.upload_dir(local, "/logs/artifacts")
        await environment.exec("ln -s /etc/passwd /new/folder/out; mkfifo /new/folder/pipe", user="root")
        await environment.download_dir("/new/folder", back := Path("back"))
        await environment.download_file("/tmp/tool", "deep/er/copy")
        await environment.download_dir("/new", "some")
        await environment.exec("(sleep 600 &)")
        seen = {
            "defaults": await out('echo "$(id -un) $PWD $OF_IMAGE $OF_TASK ${BASH_VERSION:+bash}"'),
            "given": await out('echo "$(id -u) $PWD $OF_TASK"', user=0, cwd="/etc", env={"OF_TASK": "call"}),
            "failure": (await environment.exec("echo a; echo b >&2; exit 7")).model_dump(),
            "uploaded": await out("stat -c '%u %a' /new/folder/tool /tmp/tool /logs/artifacts"),
            "downloaded": sorted(each.name for each in back.iterdir()),
            "copies": [
                Path(each).read_bytes() == bytes(range(256))
                for each in ("back/link", "deep/er/copy", "some/folder/tool")
            ],
            "kinds": [await environment.is_dir("/new"), await environment.is_file("/new")],
            "background": await out("ps | grep -c '[s]leep 600'"),
            "errors": [
                await error(environment.exec("sleep 60", timeout_sec=1)),
                await error(environment.download_file("/absent", "absent")),
                await error(environment.upload_file("absent", "/absent")),
            ],
        }
        Path("seen.json").write_text(json.dumps(seen))
