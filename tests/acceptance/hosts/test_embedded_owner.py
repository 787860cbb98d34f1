"""The embedded fleet's owner shares it with nobody."""

LIMITS = ("max_stored", "max_ledger", "max_requests", "max_waiting", "max_warm_shapes")


def test_the_owner_has_none_of_a_tenants_default_limits_even_after_setting_another_rule(embedded):
    for words in (["show", "default"], ["set", "default", "--weight", "1"]):
        tenant = embedded.json("tenant", *words)
        assert [tenant[limit] for limit in LIMITS] == [None] * len(LIMITS)
