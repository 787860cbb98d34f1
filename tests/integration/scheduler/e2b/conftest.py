import pytest


@pytest.fixture(scope="module")
def front(cluster):
    server = cluster.add_server(e2b=True)
    yield server
    server.stop()


@pytest.fixture
async def e2b(api, front):
    api.base_url, api.headers["x-api-key"] = front.url, api.token.token
    return api
