"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from support import ROOT

PAGES = sorted(
    page
    for pattern in ("README.md", "docs/**/*.md", "examples/*.md", "benchmarks/*.md")
    for page in ROOT.glob(pattern)
)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")([^\s")]+)', text):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `.pap` file's end\n```sh\n# comment [a](code.md)\n```\n"
        "[`a`](#the-pap-files-end) [b](https://example.org) `[c](code.md)`\n"
        '[`d`](gone.md) [e](page.md#comment) <img src="gone.svg">\n'
    )
    assert list(broken_links(page)) == ["gone.md", "page.md#comment", "gone.svg"]
