"""A tenant's rules: their defaults, and those of the embedded fleet's owner."""

import json

from sandfleet.models.fleet import TenantRules
from sandfleet_store.ledger.connection import key

LIMITS = ("max_stored", "max_ledger", "max_requests", "max_waiting", "max_warm_shapes")


async def limits(ledger, name):
    rules = (await ledger.tenants.get(name)).rules
    return [getattr(rules, each) for each in LIMITS], rules.private_packages


async def test_a_tenant_stored_without_the_newer_rules_gets_finite_defaults(ledger):
    await ledger.tenants.put("acme", TenantRules())
    stored = TenantRules(weight=3).model_dump(exclude={*LIMITS, "private_packages", "policy"})
    with ledger.connection.redis() as redis:
        await redis.hset(key("tenant", "acme"), "rules", json.dumps(stored))
    assert await limits(ledger, "acme") == ([2**20, 2048, 1000, 1000, 16], [])
    assert (await ledger.tenants.get("acme")).rules.weight == 3


async def test_the_embedded_fleets_owner_has_only_the_limits_that_they_set(ledger):
    await ledger.tenants.put("acme", TenantRules())
    await ledger.tenants.mark_embedded()
    assert await limits(ledger, "default") == ([None] * 5, ["pypi", "npm", "apt"])
    assert await limits(ledger, "acme") == ([2**20, 2048, 1000, 1000, 16], [])

    await ledger.tenants.put("default", TenantRules(max_stored="1T", private_packages=[]))
    await ledger.tenants.mark_embedded()
    assert await limits(ledger, "default") == ([2**20, None, None, None, None], [])
