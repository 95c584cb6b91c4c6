import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "example",
    ["demo.py", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sigmoid_attention.py", "indexer.py"))],
)
def test_example_matches_float64(example):
    run = subprocess.run([sys.executable, EXAMPLES / example], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "argest error" in run.stdout
