"""Whose templates a token may change, and who makes tokens for one sandbox."""

APP = "/v1/templates/app"
RECIPE = {"json": {"recipe": {"dockerfile": "FROM scratch"}}}
CHANGES = [("POST", f"{APP}/builds", RECIPE), ("POST", f"{APP}/rollback", {}), ("DELETE", APP, {})]


async def test_a_template_is_its_makers_until_another_builds_a_version(api, connect, worker):
    other, keeper = await connect("acme"), await connect("acme", ["templates"])
    await worker.build(api, "app")
    await worker.build(api, "app")
    await api.json("POST", f"{APP}/rollback")
    await api.json("DELETE", APP)
    await worker.build(other, "app")
    for method, path, request in CHANGES:
        assert "the role `templates`" in await api.refusal(403, method, path, **request)
    await worker.build(keeper, "app")
    for method, path, request in CHANGES:
        await other.refusal(403, method, path, **request)


async def test_a_build_does_not_replace_what_another_token_made_while_it_waited(api, connect, worker):
    late = (await api.json("POST", f"{APP}/builds", **RECIPE))["id"]
    await worker.build(await connect("acme"), "app")
    await worker.end_build(late, "app")
    job = await api.job(late)
    assert (job["state"], job["built"], (await api.json("GET", APP))["version"]) == ("cancelled", None, 1)
    assert "needs the role `templates`" in job["reason"]


async def test_a_token_for_one_sandbox_ends_with_the_token_that_made_it(api, connect, fleet):
    async def works(made):
        return (await api.get("/v1/whoami", headers={"authorization": f"Bearer {made['token']}"})).is_success

    request = {"json": {"sandbox": (await api.json("POST", "/v1/sandboxes", json={}))["id"]}}
    first, second = [await api.json("POST", "/v1/tokens", **request) for _ in range(2)]
    await (await connect("acme")).refusal(403, "DELETE", f"/v1/tokens/{first['id']}")
    await api.json("DELETE", f"/v1/tokens/{first['id']}")
    assert (await works(first), await works(second)) == (False, True)
    await fleet.ledger.tokens.revoke(api.token.id)
    assert not await works(second)


async def test_it_is_no_way_to_a_wider_role_or_to_another_tenant(api, connect):
    box, rival = (await api.json("POST", "/v1/sandboxes", json={}))["id"], await connect("rival")
    await api.refusal(422, "POST", "/v1/tokens", json={"sandbox": box, "roles": ["admin"]})
    for more in ({}, {"tenant": "acme"}):
        await rival.refusal(404, "POST", "/v1/tokens", json={"sandbox": box, **more})
