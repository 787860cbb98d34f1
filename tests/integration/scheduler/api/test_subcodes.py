"""A problem's `subcode`, from the server to the SDK's error."""

import pytest

from sandfleet import AsyncClient, InvalidRequest


@pytest.mark.parametrize(("template", "subcode"), [("nonesuch", "no_template"), ("base@99", None)])
async def test_a_missing_template_is_told_from_other_mistakes(api, template, subcode):
    async with AsyncClient(str(api.base_url), token=api.token.token) as client:
        with pytest.raises(InvalidRequest) as raised:
            await client.queue_sandbox(template=template)
    assert raised.value.subcode == subcode
