"""Two evaluations with different tokens build the same task."""

import asyncio

from sandfleet import AsyncClient
from sandfleet.adapters.builds import TaskBuilder
from tests.support.stand_in import eventually


async def test_the_later_build_gives_way_to_the_template_that_is_there(cluster, connect, worker, tmp_path):
    async def build(api):
        async with AsyncClient(cluster.servers[0].url, token=api.token.token) as fleet:
            return await TaskBuilder(fleet, "task", len).dockerfile(tmp_path / "Dockerfile", tmp_path)

    async def both_queued():
        jobs = (await apis[0].json("GET", "/v1/jobs"))["jobs"]
        return len(jobs) == 2 and jobs

    (tmp_path / "Dockerfile").write_text("FROM base\n")
    apis = [await connect("acme") for _ in range(2)]
    building = asyncio.gather(*map(build, apis))
    for job in await eventually(both_queued):
        await worker.end_build(job["id"], job["template"])
    assert await building == [f"{job['template']}@1"] * 2
