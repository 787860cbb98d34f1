"""The server's part in a Compose build, for a caller that has only HTTP."""

import pytest

GIB = 2**30


def request(service, **fields):
    compose = {"project": {"name": "p", "services": {"db": {"image": "base", **service}}}}
    return {"recipe": {"dockerfile": "FROM docker", "compose": compose}, **fields}


async def test_the_images_are_pinned_like_a_dockerfiles(api, worker):
    job = await api.json("POST", "/v1/templates/stack/builds", json=request({}))
    assert (await worker.claim(job["id"])).claim.spec.bases == {"docker": "docker@1", "base": "base@1"}


@pytest.mark.parametrize(
    ("rules", "service", "fields", "size"),
    [
        ({}, {}, {}, (2, 2560)),
        ({}, {}, {"memory": "1G"}, (2, 1024)),
        ({}, {"cpus": 64, "mem_limit": GIB}, {}, (8, 1536)),
        ({"policy": {"cpus": 1, "memory": 1024}}, {}, {}, (1, 1024)),
        ({"max_cpus": 1, "max_memory": 2048}, {}, {}, (1, 2048)),
    ],
)
async def test_the_size_follows_the_limits_and_yields_where_it_is_only_generous(
    connect, worker, rules, service, fields, size
):
    api = await connect("sized", **{"policy": {}, **rules})
    job = await api.json("POST", "/v1/templates/stack/builds", json=request(service, **fields))
    assert (job["cpus"], job["memory"]) == size


@pytest.mark.parametrize(
    ("service", "says"),
    [
        ({"mem_limit": 64 * GIB}, "too large for this fleet"),
        ({"runtime": "nvidia"}, "services.db.runtime"),
        ({"volumes": [{"type": "bind", "source": "/home"}]}, "/home is outside"),
        ({"build": {"context": "/srv/stack"}}, "has no Dockerfile"),
        ({"image": "nonesuch"}, "no template 'nonesuch'"),
        ({"volumes": "text"}, "volumes"),
    ],
)
async def test_what_cannot_be_had_is_refused_before_it_is_queued(api, worker, service, says):
    response = await api.post("/v1/templates/stack/builds", json=request(service))
    assert response.is_client_error
    assert says in response.json()["detail"]
