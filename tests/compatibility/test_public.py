import pkgutil

import pytest

import sandfleet
from sandfleet import Client
from tests.compatibility import record, surface


@pytest.mark.parametrize("area", surface.AREAS)
def test_the_interface_breaks_only_as_the_changelog_says(area):
    recorded, today = record.parse((record.PUBLIC / f"{area}.txt").read_text()), surface.today(area)
    broken = record.breaks(recorded, today, record.announced(record.CHANGELOG.read_text()))
    assert not broken, "\n".join(["users' programs would break, and CHANGELOG.md does not say so:", *broken])
    new = sorted(thing for thing in today.keys() | recorded if today.get(thing) != recorded.get(thing))
    assert not new, f"{new} has changed; update the record: run `python -m tests.compatibility.record`"


def test_nothing_is_public_by_accident():
    for package in (sandfleet, sandfleet.inspect):
        modules = {each.name for each in pkgutil.iter_modules(package.__path__)}
        assert not modules & set(package.__all__), "importing the module would replace the public name"
        assert {name for name in dir(package) if name[0] != "_"} - modules == set(package.__all__)


RECORD = "f: call; needs a; needs role admin\nf(a): int; needs value <= 10; needs value >= 1\n"


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("f(a)", "f(b)", "f(a) is gone"),
        ("int", "str", "f(a) has lost `int`"),
        ("needs a", "needs a; needs b", "f now needs b"),
        ("<= 10", "<= 9", "f(a) now needs value <= 9"),
        (">= 1", ">= 2", "f(a) now needs value >= 2"),
        ("role admin", "role submit", "f now needs role submit"),
        ("int", "int; str", None),
        ("needs a; ", "", None),
        ("<= 10", "<= 11", None),
        ("role admin", "role admin|submit", None),
        ("f(a)", "g: call; needs c\nf(a)", None),
    ],
)
def test_the_record_takes_additions_only(tmp_path, old, new, says):
    (path := tmp_path / "record").write_text(RECORD)
    today = record.parse(RECORD.replace(old, new))
    assert record.update(path, today) == ([says] if says else [])
    assert record.parse(path.read_text()) == (record.parse(RECORD) if says else today)


CHANGELOG = """# Changelog
## Newest
`g` is faster.
### Changed public names
| name | change | upgrade step |
|---|---|---|
| `f(a)`, `POST /f query a` | is now `b` | Pass `b`. |
| `f` | needs `b` | |
### More
| `h` | is gone | Use `f`. |
## Older
### Changed public names
| name | change | upgrade step |
|---|---|---|
| `i` | is gone | Use `f`. |
"""


def test_only_a_name_with_an_upgrade_step_in_the_newest_release_is_announced():
    assert record.announced(CHANGELOG) == {"f(a)", "POST /f query a"}


def test_the_record_takes_a_break_that_is_announced_and_no_other(tmp_path):
    (path := tmp_path / "record").write_text(RECORD)
    renamed, announced = RECORD.replace("f(a)", "f(b)"), record.announced(CHANGELOG)
    stricter = record.parse(renamed.replace("needs a", "needs b"))
    assert record.update(path, stricter, announced) == ["f now needs b"]
    assert path.read_text() == RECORD
    assert record.update(path, record.parse(renamed), announced) == []
    assert record.parse(path.read_text()) == record.parse(renamed)


def test_a_changed_signature_is_seen(monkeypatch):
    def job(self, tenant: str, id: str) -> sandfleet.Job: ...

    before = surface.today("python")
    monkeypatch.setattr(Client, "job", job)
    assert record.breaks(before, surface.today("python")) == [
        "Client.job now needs tenant",
        "Client.job(id) has lost `at 1`",
    ]
