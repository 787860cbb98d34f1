from sandfleet_store.ledger.jobs import polls


async def test_a_poll_is_repeated_until_it_ends(ledger):
    first = await ledger.polls.begin("box", "w")
    assert await ledger.polls.begin("box", "w") == first == (first.key, False)
    assert first not in (await ledger.polls.begin("box", "other"), await ledger.polls.begin("fork", "w"))
    await ledger.polls.note_gap_told("box", "w", first)
    assert await ledger.polls.begin("box", "w") == (first.key, True)
    await ledger.polls.end("box", "w")
    assert (await ledger.polls.begin("box", "w")).key != first.key


async def test_a_sandbox_keeps_few_polls(ledger, monkeypatch):
    monkeypatch.setattr(polls, "MOST_POLLS", 2)
    first, *_ = [await ledger.polls.begin("box", name) for name in "abc"]
    assert await ledger.polls.begin("box", "a") != first
