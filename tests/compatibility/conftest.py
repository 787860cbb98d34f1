from types import SimpleNamespace

import pytest

from tests.compatibility.samples import RELEASES, SETTINGS, filled_store, load_ledger, read
from tests.support.cluster import Cluster
from tests.support.redis import RedisServer
from tests.support.stand_in import StandIn, fleet_of


@pytest.fixture(scope="module", params=RELEASES)
async def old(request, tmp_path_factory):
    """The stored answers are asked for again at once, before any test changes the fleet."""
    release, folder = request.param, tmp_path_factory.mktemp("upgrade")
    with RedisServer(folder / "redis") as redis, redis.client() as raw:
        load_ledger(raw, read(release, "ledger.json"))
        await (await filled_store(release, folder / "objects")).close()
        with Cluster(folder, redis=redis, **SETTINGS) as cluster:
            facts = read(release, "facts.json")
            cluster.token = facts["token"]
            with cluster.add_server().http(cluster.token) as http, cluster.client() as client:
                responses = {path: http.get(path) for path in read(release, "answers.json")}
                async with fleet_of(cluster) as fleet:
                    compat = raw.hget("sf:worker:worker-1", "compat").decode()
                    worker = await StandIn(fleet).join(compat=compat)
                    parts = {"cluster": cluster, "client": client, "fleet": fleet, "worker": worker}
                    yield SimpleNamespace(release=release, responses=responses, redis=raw, **parts, **facts)
