"""Every relative link in the docs leads to a file, and to a heading that it has."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    seen = Counter()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def broken_links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline)):
        scheme, host, path, _, anchor = urlsplit(link)
        if scheme or host:
            continue
        target = page.parent / unquote(path) if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def test_every_relative_link_resolves():
    pages = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    pages = (page.relative_to(index.parent) for page in index.parent.rglob("*.md") if page != index)
    assert [str(page) for page in pages if f"]({page})" not in index.read_text()] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `run` command\n[a](#the-run-command) [b](#other) ![c](gone.png) `[d](code.md)`")
    assert list(broken_links(page)) == ["#other", "gone.png"]
