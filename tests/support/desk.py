"""Runs `sandfleet batch` as a process."""

import asyncio
import json
import subprocess

from tests.support.cluster import SANDFLEET
from tests.support.stand_in import eventually


class Desk:
    """A user's folder, with jobs.jsonl and results.jsonl."""

    def __init__(self, folder, env):
        self.folder, self.env, self.processes = folder, env, []
        self.jobs, self.out = folder / "jobs.jsonl", folder / "results.jsonl"

    def write(self, *jobs):
        lines = (json.dumps({"command": job} if isinstance(job, str) else job) for job in jobs)
        self.jobs.write_text("\n".join(lines))

    async def start(self, *flags, **streams):
        argv = [*SANDFLEET, "batch", self.jobs.name, "--out", self.out.name, "--max-faults", "0", *flags]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        self.processes.append(
            await asyncio.create_subprocess_exec(*argv, env=self.env, cwd=self.folder, **streams)
        )
        return self.processes[-1]

    async def run(self, *flags, code=0):
        return await self.ends(await self.start(*flags), code)

    async def ends(self, process, code):
        self.stdout, stderr = await process.communicate()
        assert process.returncode == code, stderr.decode()
        return stderr.decode()

    def results(self, *fields):
        lines = self.out.read_text().splitlines(keepends=True) if self.out.exists() else []
        found = [json.loads(line) for line in lines if line.endswith("\n")]
        return [tuple(map(each.get, fields)) if fields[1:] else each[fields[0]] for each in found]

    async def until_results(self, count):
        async def enough():
            return len(self.results("id")) == count

        await eventually(enough)
