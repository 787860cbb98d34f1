"""Users' text stays text in a spreadsheet."""

import csv
import io
import sys

from sandfleet_cli.console.spreadsheet import print_csv, text_cell

RISKY = ["=cmd|' /C calc'!A0", "+1", "-2", "@x", "\t=1", "\r=1", "\n=1", " =1", '"=1"', "\uff1d1", "'a", ""]
CONVERTED = [
    "007",
    "1e5",
    "12345678901234567890",
    "1/2",
    "$5",
    "(5)",
    "#N/A",
    "TRUE",
    "SEPT2",
    "March 1, 2027",
]
WORDS = ["acme", "a;=1", 'a","=1', "a\r=1", "a\n=1", "été", "trueman", "market"]


def test_only_what_is_not_plainly_a_word_gets_an_apostrophe():
    assert [text_cell(text) for text in RISKY + CONVERTED] == [f"'{text}" for text in RISKY + CONVERTED]
    assert [text_cell(text) for text in WORDS] == WORDS


def test_each_text_comes_back_from_one_quoted_cell(capsys):
    texts = RISKY + CONVERTED + WORDS
    print_csv(["key", "runs"], ([text_cell(text), 1] for text in texts))
    head, *rows = csv.reader(io.StringIO(printed := capsys.readouterr().out, newline=""))
    assert head == ["key", "runs"]
    assert [(key.removeprefix("'"), runs) for key, runs in rows] == [(text, "1") for text in texts]
    assert '\n"a;=1",1\n' in printed


def test_a_label_cannot_drive_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_csv(["key"], [["a\x1b[2J"]])
    assert capsys.readouterr().out == 'key\n"a\\x1b[2J"\n'
