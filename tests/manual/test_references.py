"""What the manual points to exists, and what exists is in the manual."""

import pkgutil
import re
from importlib import import_module

import pytest

from attnc.commands import parsers

from .pages import PAGES, ROOT, anchors, local_links, prose


def broken_links(page):
    for link in local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    assert not list(broken_links(page))


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    good = "# `a.f(x, *)` too\n\n[a](#afx--too) [b](page.md) [c](https://example.com/x) `f[0](x)`\n"
    page.write_text(good + '[d](#e) [`e`](page.md#e) [f](gone.md) <img src="gone.png">\n```sh\n# e\n```\n')
    assert list(broken_links(page)) == ["#e", "page.md#e", "gone.md", "gone.png"]


def test_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/[\w-]+\.md)\) \|", prose(PAGES[0]))
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_every_command_is_listed():
    listed = re.findall(r"(?m)^\| \[`attnc (\w+)`\]", prose(ROOT / "docs/commands.md"))
    assert sorted(listed) == [module.name for module in pkgutil.iter_modules(parsers.__path__)]


@pytest.mark.parametrize(
    "name", ["", ".masks", ".scores", ".lang", ".torch", ".torch.fa3", ".torch.fa4", ".transformers"]
)
def test_public_names_are_the_promised_ones(name):
    if name.startswith((".torch", ".transformers")):
        pytest.importorskip(name.split(".")[1])
    (row,) = re.findall(rf"(?m)^\| `attnc{name}` \|(.*)", prose(ROOT / "docs/api.md"))
    assert sorted(re.findall(r"`(\w+)`", row)) == sorted(import_module(f"attnc{name}").__all__)
