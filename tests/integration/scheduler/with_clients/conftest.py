from contextlib import suppress

import pytest

from tests.support.cluster import clean_environment
from tests.support.desk import Desk


@pytest.fixture
async def desk(tmp_path, cluster, api):
    desk = Desk(tmp_path, clean_environment(url=cluster.servers[0].url, token=api.token.token))
    yield desk
    for process in desk.processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
