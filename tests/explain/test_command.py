"""`attnc explain`, as a user runs it."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import attnc
from attnc.commands.cli import main
from attnc.commands.explain.explanation import Request, explain
from attnc.commands.explain.page import page_of
from attnc.commands.explain.structure import structure_of
from attnc.errors import CompileError

from ..compiler.baselines import HOPPER, with_role
from ..tune.jobs import SPECS as TUNED_SPECS
from .entries import causal, inputs_of

SPECS = """
import attnc

ids = attnc.table(name="<b>ids</b>", dtype="i32", ndim=1)
prefill = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal())
documents = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=lambda b, h, i, j: ids[i] == ids[j])
decode = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, page_size=16, max_q_len=1)
stripes = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=lambda b, h, i, j: (i - j) % 512 < 9)
"""
PREFILL = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal())


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "specs.py").write_text(SPECS)

    def run(*arguments, status=0):
        assert main(["explain", *arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def flowing(text):
    return " ".join(text.split())


@pytest.mark.parametrize("target", ["sm_100a", pytest.param("sm_90a", marks=pytest.mark.slow)])
def test_each_launch_of_a_backward_pass(run, target):
    text = run("specs.py:prefill", "--target", target, "--entry", "backward+by_head", "--q-len", "4096")
    entry = attnc.compile(replace(PREFILL, backward=True), target).backward_entries["backward+by_head"]
    for each in entry.plan.launches:
        assert re.search(
            rf"^  {each.function} .* {each.threads} +\d+ +0 +{each.shared_bytes:,}$", text, re.MULTILINE
        )
    _, by_queries, by_keys = text.split("\nLaunch ")
    assert f"{entry.report.registers} registers a thread" in by_keys and "of the query loop" in by_keys
    assert (f"(TMEM): {entry.report.tmem_columns} of" in by_keys) == (target == "sm_100a")
    rate = {"sm_100a": 8192, "sm_90a": 4096}[target]
    for part, products in ((by_queries, 3), (by_keys, 4)):
        rows, columns = map(int, re.search(r"one trip: (\d+) \w+ by (\d+)", part).groups())
        assert re.search(rf"tensor cores +{products * 2 * rows * columns * 64 // rate:,} ", part)
        queries, keys = map(int, re.search(r"in tiles of (\d+) by (\d+)", part).groups())
        first_query, first_key = np.ogrid[4096:8192:queries, 0:8192:keys]
        empty, full = (first_key >= first_query + queries).sum(), (first_key + keys - 1 <= first_query).sum()
        assert re.search(rf"^  {empty:,} empty, \d+ partial, {full:,} full", part, re.MULTILINE)


@pytest.mark.slow
def test_a_backward_pass_with_whole_groups_and_a_table_is_drawn(run, tmp_path):
    np.savez("tables.npz", **{"<b>ids</b>": np.arange(1024, dtype=np.int32) // 256})
    options = ["--target", "sm_90a", "--kv-len", "1024", "--tables", "tables.npz", "--head", "1", "--html"]
    text = run("specs.py:documents", "--backward", *options)
    assert "entry backward\n" in text and "Not shown" not in text
    for empty, full in re.findall(r"(\d+) empty, 0 partial, (\d+) full", text):
        assert int(empty) == 3 * int(full)
    assert "key_sums2" in Page((tmp_path / "documents.html").read_text()).texts
    assert "loops are in query_sums1, key_sums2" in run(
        "specs.py:prefill", "--launch", "x", "--kv-len=9", status=2
    )
    assert "a paged cache has no gradients" in run("specs.py:decode", "--backward", status=2)


@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_the_text_agrees_with_the_report(run, target):
    text, report = run("specs.py:prefill", "--target", target), attnc.compile(PREFILL, target).report
    assert f"prefill, for {target}, entry long" in text
    assert f"{report.registers} registers a thread at launch, 0 bytes spilled" in text
    assert f"Shared memory (SMEM): {report.smem_bytes:,} of" in text
    assert (f"Tensor memory (TMEM): {report.tmem_columns} of" in text) == (target == "sm_100a")
    for role in report.schedule.roles:
        assert re.search(rf"^  {role.name} +[\d-]+ +{role.registers} ", text, re.MULTILINE)
        assert re.search(rf"^  {role.name}: [\d,]+ = ", text, re.MULTILINE)
    assert "Estimated cycles" in text
    assert ("No B200 has run attnc" in flowing(text)) == (target == "sm_100a")


@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_the_maps_account_for_all_memory(target):
    kernel = causal(target)
    structure = structure_of(inputs_of(kernel))
    assert [region.start for region in structure.smem] == [0, *(region.end for region in structure.smem[:-1])]
    assert structure.smem[-1].end == kernel.report.smem_bytes
    assert {(region.size, region.slots) for region in structure.smem if region.name == "load.k.0"} == {
        (16384, 2)
    }
    columns = max((region.end for region in structure.tmem), default=0)
    assert kernel.report.tmem_columns // 2 <= columns <= kernel.report.tmem_columns
    routes = {
        channel.name: (channel.producers, channel.consumers, channel.each_tile)
        for channel in structure.channels
    }
    reader = "mma" if target == "sm_100a" else "math"
    assert routes["load.k.0"] == (("load",), (reader,), True)
    assert routes["load.q.0"] == (("load",), (reader,), False)


def test_lengths_choose_the_entry_and_the_tiles(run):
    text = run("specs.py:decode", "--target", "sm_90a", "--kv-len", "1000")
    assert "entry short+clusters" in text and "1 query by 1,000 keys" in text and "0 empty, 1 partial" in text
    assert "The limit is memory" in text


@pytest.mark.slow
def test_it_opens_with_the_line_that_hides_tiles(run):
    text = flowing(run("specs.py:stripes", "--target", "sm_90a", "--q-len", "1024", "--kv-len", "1024"))
    visited, needed = re.search(r"a head visits (\d+) tiles, and needs (\d+)", text).groups()
    assert visited == needed and "`mod` at specs.py:8 hides tiles" in text and "Estimated time" in text


def test_sm_80_has_all_but_the_cycles(run):
    text = run("specs.py:decode", "--target", "sm_80")
    assert "no cycle model for sm_80" in text
    loops = dict(re.findall(r"^  (\w+): \d+ = (.*)", text, re.MULTILINE))
    assert "HMMA" in loops["scores"] and "HMMA" in loops["output"]


def test_without_nvdisasm_the_rest_is_shown(run, tmp_path, monkeypatch):
    def find_tool(name, package):
        raise CompileError(f"{name} was not found; install it with `pip install {package}`")

    monkeypatch.setattr("attnc.commands.explain.sass.find_tool", find_tool)
    text = flowing(run("specs.py:prefill", "--target", "sm_90a", "--html"))
    for shown in (text, (tmp_path / "prefill.html").read_text()):
        assert (
            shown.count(
                "Not shown: nvdisasm was not found; install it with `pip install nvidia-cuda-nvdisasm`"
            )
            == 2
        )
        assert "Shared memory (SMEM)" in shown and "partial" in shown


def test_named_tables_come_from_a_file(run):
    command = ("specs.py:documents", "--target", "sm_90a", "--kv-len", "1024")
    assert "give it with --tables FILE.npz" in flowing(run(*command))
    np.savez("tables.npz", **{"<b>ids</b>": np.zeros(1024, np.int32)})
    assert "0 empty, 0 partial" in run(*command, "--tables", "tables.npz")
    np.savez("flat.npz", **{"<b>ids</b>": np.zeros((1, 4), np.int32)})
    assert "give a 1-d array of i32" in run(*command, "--tables", "flat.npz", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("specs.py --html", "choose one, as in specs.py:prefill"),
        ("specs.py:prefill --target sm_90a --entry wide", "--entry is 'wide'; this kernel has long, "),
        ("specs.py:prefill --kv-len 0", "--kv-len is 0; for this spec, give a number from 1 to"),
        ("specs.py:prefill --q-len 99999999999", "--q-len is 99999999999"),
        ("specs.py:decode --q-len 2", "from 1 to 1"),
        ("specs.py:prefill --head 2", "from 0 to 1"),
        ("specs.py:prefill --tables specs.py", "give a file from numpy.savez"),
        ("specs.py:prefill --tables none.npz", "No such file"),
        ("specs.py:prefill --html specs.py", "specs.py exists, and is no page of attnc's"),
        ("specs.py:prefill --html .", "exists, and is no page"),
        ("specs.py:prefill --html nowhere/page.html", "there is no folder nowhere"),
    ],
)
def test_bad_input_is_refused_and_changes_no_file(run, tmp_path, arguments, message):
    assert message in run(*arguments.split(), status=2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"specs.py": SPECS}


def test_a_page_has_every_pass_needs_nothing_else_and_replaces_an_older_one(run, tmp_path):
    run("specs.py:prefill", "--target", "sm_90a", "--html", "page.html")
    assert "Wrote page.html" in run("specs.py:prefill", "--html", "page.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "specs.py"]
    page, kernel = Page((tmp_path / "page.html").read_text()), attnc.compile(PREFILL)
    assert page.count("pre") == 1 + len(kernel.passes) and set(kernel.passes) <= set(page.texts)
    assert kernel.ir(after="allocate-tmem") in page.texts
    assert any("No B200 has run attnc" in text for text in page.texts)
    references = [value for _, given in page.tags for name, value in given.items() if name in ("src", "href")]
    assert references and all(reference.startswith("#") for reference in references)


MARKUP = '</script></pre>"><img src=x>&amp;'


@pytest.fixture
def page_with_markup_in_every_name(monkeypatch):
    def mask(b, h, i, j):
        return j <= i

    mask.__name__ = MARKUP
    schedule = with_role(HOPPER, "math", name=MARKUP)
    monkeypatch.setattr(
        "attnc.commands.explain.explanation.compile",
        lambda spec, target: attnc.compile(spec, target, schedule),
    )
    spec = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=mask)
    return page_of(explain(MARKUP, spec, Request("sm_90a", kv_len=1024)))


def test_names_stay_text(page_with_markup_in_every_name):
    page = Page(page_with_markup_in_every_name)
    assert (page.count("img"), page.count("script")) == (0, 1)
    assert page.texts.count(MARKUP) >= 3 and any(f"mask={MARKUP}" in text for text in page.texts)
    assert any(given.get("title") == MARKUP for _, given in page.tags)


def test_the_script_runs_in_a_browser(page_with_markup_in_every_name, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    (tmp_path / "page.html").write_text(page_with_markup_in_every_name)
    options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *options, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert page.count("img") == 0
    assert all(int(given["width"]) > 0 for tag, given in page.tags if tag == "canvas")
    assert [given["aria-pressed"] for tag, given in page.tags if tag == "button"][:2] == ["true", "false"]
    assert ("span", {"class": "op"}) in page.tags


def test_a_program_with_a_table_and_two_outputs(run, tmp_path):
    text = run(f"{TUNED_SPECS}:two_outputs", "--target", "sm_90a", "--html")
    assert "weights" in text and "cycles" in text
    (page,) = tmp_path.glob("*.html")
    assert "totals" in " ".join(Page(page.read_text()).texts)
