"""Families and variants are programs and schedules: no pass knows one by name."""

import re
from pathlib import Path

import attnc.passes

NAMES = re.compile(r"(?<![a-z])mla|prefill|decod(e|ing)|alibi|soft_?cap|sigmoid", re.IGNORECASE)


def test_no_pass_names_a_family_or_a_variant():
    sources = list(Path(attnc.passes.__file__).parent.rglob("*.py"))
    assert sources
    mentions = [
        f"{source.name}:{number}: {line.strip()}"
        for source in sources
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if NAMES.search(line)
    ]
    assert not mentions
