"""`attnc selftest`, and the benchmark's checking and timing."""

from contextlib import closing
from dataclasses import replace

import pytest

from attnc.commands.bench.cases import CASES
from attnc.commands.bench.measure import measure_case
from attnc.commands.bench.stations import new_station
from attnc.commands.cli import main

pytestmark = pytest.mark.gpu


def test_selftest_passes(capsys):
    assert main(["selftest", "--only", "causal, BF16"]) == 0
    assert "1 passed, 0 failed" in capsys.readouterr().out


def test_bench_checks_and_times_each_contender():
    case = replace(CASES["P3"], q_lens=(512,), kv_lens=(512,), q_heads=2, kv_heads=1)
    with closing(new_station()) as station:
        result = measure_case(station, case, {"attnc": None, "fa2": None}, rounds=1)
    assert list(result.outcomes) == ["attnc", "fa2"]
    for outcome in result.outcomes.values():
        assert (outcome.refusal, outcome.wrong, len(outcome.rounds)) == (None, None, 1)
