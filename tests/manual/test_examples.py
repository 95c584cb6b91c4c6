"""Runs the manual's examples. docs/testing.md says which blocks run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from attnc.commands.cli import _parser

from .pages import GPU, PAGES, SLOW, blocks


def run(page, folder, *marks):
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return subprocess.run(
        [sys.executable, Path(__file__).with_name("run_page.py"), page, *marks],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *paths])},
        capture_output=True,
        text=True,
    )


def cases():
    for page in PAGES:
        present = {block.mark for block in blocks(page) if block.can_run}
        if None in present:
            yield pytest.param(page, [""], id=page.stem)
        if SLOW in present:
            yield pytest.param(page, ["", SLOW], id=f"{page.stem}-slow", marks=pytest.mark.slow)
        if GPU in present:
            yield pytest.param(page, [GPU], id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("page, marks", list(cases()))
def test_examples_run(page, marks, tmp_path):
    code = "".join(block.text for block in blocks(page) if (block.mark or "") in marks)
    for extra in set(re.findall(r"(?m)^(?:import|from) (?:attnc\.)?(torch|transformers)\b", code)):
        pytest.importorskip(extra)
    done = run(page, tmp_path, *marks)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_well_formed(page):
    assert 2 * len(blocks(page)) == page.read_text("utf-8").count("```")
    for block in blocks(page):
        assert block.mark in (None, GPU, SLOW), f"{page}:{block.line}"
        if block.language in ("python", "py"):
            block.compiled()
        for program, *arguments in block.commands:
            if program == "attnc":
                _parser().parse_args(arguments)


@pytest.mark.parametrize(
    "broken, report",
    [
        ("```python\nassert number == 2\n```", 'page.md", line 11'),
        ("- In a list:\n  ```python\n  assert number == 2\n  ```", 'page.md", line 12'),
        ("```sh\nattnc explain numbers_.py\n```", "numbers_.py names no attnc.Attention"),
    ],
)
def test_a_broken_example_fails(broken, report, tmp_path):
    page = tmp_path / "page.md"
    start = "```python\n# numbers_.py\nnumber = 1\n```\n\n```python\nfrom numbers_ import number\n```\n\n"
    page.write_text(start + broken + "\n")
    done = run(page, tmp_path, "")
    assert done.returncode and report in done.stderr
