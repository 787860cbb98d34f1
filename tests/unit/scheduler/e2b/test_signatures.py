"""Finding the access token with which E2B's SDK has signed a file's URL."""

import pytest
from e2b.sandbox.signature import get_signature

from sandfleet.errors import Unauthorized
from sandfleet_scheduler.e2b import signatures
from sandfleet_scheduler.e2b.signatures import FileSignature, IssuedTokens
from sandfleet_store.ledger.jobs.access import AccessPair

PAIRS = [AccessPair(f"sbx_{number}", "key") for number in range(1200)]


class Index:
    """A pair's mark is its place in the list."""

    def __init__(self, pairs):
        self.pairs, self.sent = list(pairs), 0

    async def since(self, mark, limit):
        found = self.pairs[mark : mark + limit]
        self.sent += len(found)
        return found, mark + max(len(found) - 1, 0)


def query(path, token):
    return {"path": path, "signature": get_signature(path, "read", None, token)["signature"]}


async def test_the_signer_is_found_among_many_and_only_news_are_read_again(monkeypatch):
    issued = IssuedTokens(index := Index(PAIRS[:-1]), "/".join)

    async def signer(pair):
        return await FileSignature.parse("GET", query("é", "/".join(pair)), None).signer(
            await issued.current()
        )

    assert (await signer(PAIRS[0]), await signer(PAIRS[-1])) == (PAIRS[0], None)
    index.pairs, index.sent = PAIRS, 0
    assert (await signer(PAIRS[-1]), index.sent) == (PAIRS[-1], 2)
    index.pairs = PAIRS[1:]
    monkeypatch.setattr(signatures, "_FORGET_AFTER", -1)
    assert await signer(PAIRS[0]) is None


def test_a_signature_to_read_cannot_be_cut_into_one_to_write():
    signed = query("a:write", "token")
    with pytest.raises(Unauthorized):
        FileSignature.parse("POST", signed | {"path": "a"}, "read:")


@pytest.mark.parametrize("wrong", [{"signature": "v1_é"}, {"signature_expiration": "9" * 5000}])
def test_a_malformed_one_is_refused_before_any_token_is_tried(wrong):
    with pytest.raises(Unauthorized, match="invalid signature"):
        FileSignature.parse("GET", query("a", "token") | wrong, None)
