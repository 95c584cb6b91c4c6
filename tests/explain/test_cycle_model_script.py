"""benchmarks/cycle_model.py, on a run whose times are made up."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from attnc.commands.bench.cases import CASES
from attnc.commands.bench.lineup import OURS
from attnc.commands.bench.results import CaseResult, Outcome, Run

SCRIPT = Path(__file__).parents[2] / "benchmarks/cycle_model.py"


def test_predictions_follow_the_work_the_card_and_the_measured_clock(tmp_path):
    outcomes = {"P3": Outcome([4e-3]), "D1": Outcome([1e-3]), "P6": Outcome(refusal="did not run")}
    outcomes |= dict.fromkeys(("S1", "S4", "B3"), Outcome([1e-3]))  # which the model leaves out
    results = [CaseResult(CASES[name], {OURS: outcome}) for name, outcome in outcomes.items()]
    run = Run("NVIDIA H200", 1, cases=results).to_data()
    run["cases"][0]["contenders"][OURS]["sm_mhz"] = 1500
    (tmp_path / "run.json").write_text(json.dumps(run))
    command = [sys.executable, SCRIPT, "check", tmp_path / "run.json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = {cells[0]: cells[1:] for line in lines if line[:2] == "| " for cells in [line[2:-2].split(" | ")]}
    assert list(rows) == ["Case", "P3", "D1"]

    # Causal attention is half of the pairs, and a little more for the tiles on the diagonal.
    flops = 2 * 4 * 32 * 8192**2 / 2 * (128 + 128)
    assert rows["P3"][:2] == ["1,500", "tensor cores"]
    assert 1 < float(rows["P3"][2].replace(",", "")) / (1e6 * flops / (4096 * 132 * 1500e6)) < 1.05
    assert rows["D1"][:2] == ["1,830, assumed", "memory"]
    assert float(rows["D1"][2]) == pytest.approx(1e6 * CASES["D1"].cache_bytes / 4.8e12, abs=0.1)
    assert rows["D1"][3:] == ["1,000.0", "-55%"]
