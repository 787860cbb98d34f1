"""What the worker makes of a guest's answers about files, also of hostile ones."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from sandfleet.errors import Conflict, InvalidRequest, Pending
from sandfleet.models.guest.files import FileQuery, ListQuery, Remove, SearchQuery, UserQuery
from sandfleet_templates.agent import messages
from sandfleet_workers.guest.filesystem import receive_records
from sandfleet_workers.masking import Masks
from sandfleet_workers.sandbox.session import files
from sandfleet_workers.sandbox.session.session import CommandDefaults

SECRET = "hunter2-hunter2"
FACTS = {"kind": "file", "size": 1, "mode": 0, "uid": 0, "gid": 0, "owner": "o", "group": "g", "modified": 0}


def line(**record):
    return json.dumps(record).encode() + b"\n"


def entry(path="/a", **facts):
    return line(entry={**FACTS, "path": path, **facts})


class Answering:
    """A guest whose answer is what `answer` makes of the request. None stands for silence."""

    def __init__(self, answer):
        self._answer = answer

    def file_operation(self, context, do, path, *, margin, **fields):
        self._chunks = iter(self._answer(fields))
        return receive_records(self, margin)

    async def receive(self):
        await asyncio.sleep(0)
        if (chunk := next(self._chunks, b"")) is None:
            await asyncio.Future()
        return (messages.DATA, chunk) if chunk else None


def session(answer, *secrets):
    return files.SessionFiles(Answering(answer), CommandDefaults({}, "/", "0", 1), Masks(secrets))


@pytest.mark.parametrize(
    "answer",
    [
        [b"no JSON\n"],
        [b"[1]\n"],
        [b"[" * 50_000 + b"\n"],
        [b"x" * 60_000] * 3,
        [entry()[:-1]],
        [line(entry=7)],
        [line(entry={})],
        [entry(kind="door")],
        [entry(size=-1)],
        [entry("/\ud800")],
        [entry("/a\0b")],
        [entry(modified="now")],
        [entry(modified=float("nan"))],
        [line(mark=["/a", -1, 1])],
    ],
)
async def test_a_malformed_answer_is_refused(answer):
    with pytest.raises(InvalidRequest, match="the guest's answer"):
        await session(lambda _: answer).entries(ListQuery(path="/"))


async def test_an_endless_answer_gives_a_bounded_page():
    page = await session(lambda _: iter(lambda: entry("/" + "a" * 4000), 0)).entries(ListQuery(path="/"))
    assert 500 < len(page.entries) < 550
    assert page.next


async def test_a_guest_that_gets_no_further_is_given_up(monkeypatch):
    monkeypatch.setattr(files, "_ANSWER_WITHIN", 0.05)
    silent = session(lambda _: [None])
    for call in (silent.entries(ListQuery(path="/")), silent.entry(FileQuery(path="/"))):
        with pytest.raises(Conflict, match="no further"):
            await call
    with pytest.raises(Pending):
        await silent.change("remove", Remove(path="a"))
    page = await session(lambda _: [line(mark=["/big", 7, 2]), None]).search(
        SearchQuery(path="/", pattern="x")
    )
    assert (page.matches, files._Cursor.parse(page.next)) == ([], files._Cursor("/big", 7, 2))


@pytest.mark.parametrize(("call", "given"), [("user", UserQuery()), ("stop_watcher", "one")])
async def test_a_guest_that_is_silent_about_a_user_or_a_watcher_is_given_up(monkeypatch, call, given):
    monkeypatch.setattr(files, "_ANSWER_WITHIN", 0.01)
    guest = SimpleNamespace(user=lambda _: asyncio.Future(), watcher=lambda *_: asyncio.Future())
    silent = files.SessionFiles(guest, CommandDefaults({}, "/", "0", 1), Masks())
    with pytest.raises(Conflict, match="no further"):
        await asyncio.wait_for(getattr(silent, call)(given), 5)


async def test_a_name_that_holds_a_secret_is_neither_shown_nor_put_in_a_cursor():
    paths = ["/a", f"/b{SECRET}", f"/c{SECRET}", "/d", "/e"]
    box = session(lambda asked: [entry(path) for path in paths if path > asked["mark"][0]], SECRET)
    names, cursor = [], None
    for _ in paths:
        page = await box.entries(ListQuery(path="/", limit=1, cursor=cursor))
        names, cursor = names + [each.name for each in page.entries], page.next
        assert SECRET not in files._Cursor.parse(cursor).path
    assert (names, cursor) == (["a", "b***", "c***", "d", "e"], None)


async def test_a_secret_that_the_cut_of_a_line_splits_is_not_shown():
    text = SECRET[3:] + "." * 60 + SECRET + "." * 60 + SECRET[:-3]
    match = line(match={"path": "/a", "line": 1, "text": text, "cut": [True, True]})
    [found] = (await session(lambda _: [match], SECRET).search(SearchQuery(path="/", pattern="x"))).matches
    assert found.text.strip(".") == "***"


async def test_no_part_of_a_secret_with_a_slash_is_a_name():
    secret = "wJalrXUtnFEMI/bPxRfiCYEXAMPLEKEY"
    found = await session(lambda _: [entry(f"/keys/{secret}")], secret).entry(FileQuery(path="x"))
    assert (found.path, found.name) == ("/keys/***", "***")


@pytest.mark.parametrize(("field", "length"), [("real_path", messages.MAX_PATH), ("owner", 256)])
async def test_a_secret_that_the_agent_has_cut_is_not_shown(field, length):
    whole, cut = SECRET[:-2].rjust(length - 1, "/"), SECRET[:-2].rjust(length, "/")
    for given, shown in ((whole, whole), (cut, cut.removesuffix(SECRET[:-2]) + "***")):
        box = session(lambda _, given=given: [entry(**{field: given})], SECRET)
        assert getattr(await box.entry(FileQuery(path="x")), field) == shown
