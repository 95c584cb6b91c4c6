"""Schedules that were written with the first release's fields and step names. These were its defaults."""

import json
from pathlib import Path

import pytest

import attnc
from attnc._kernel import uncompiled

STORED = [
    json.loads(line) for line in Path(__file__).with_name("first_schedules.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize(
    "stored", [pytest.param(each, marks=[pytest.mark.slow] * bool(n % 8)) for n, each in enumerate(STORED)]
)
def test_it_is_still_lowered(stored):
    spec = getattr(attnc, stored["spec"])(**stored["fields"])
    kernel = uncompiled(spec, stored["target"], attnc.Schedule.from_data(stored["schedule"]))
    roles = kernel.ir(after="lower-channels").count('"pipe.role"')
    assert roles >= len(stored["schedule"]["roles"])


def test_its_fields_keep_their_order():
    fields = STORED[0]["schedule"]
    by_name = attnc.Schedule.from_data(fields)
    assert attnc.Schedule(*(getattr(by_name, name) for name in fields)) == by_name
