"""The programs in examples/, against the catalog's twins in float64."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc.commands.explain import loops, sass
from attnc.commands.verify.programs import PERIOD
from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right
from ..support.inputs import sequences

pytestmark = pytest.mark.either_target

FOLDER = Path(__file__).parents[2] / "examples"
# Each one's file and function, by its twin's name.
EXAMPLES = {
    "differential": ("differential_attention.py", "differential_attention"),
    "rotated": ("rotated_queries.py", "rotated_attention"),
    "gated": ("gated_attention.py", "gated_attention"),
    "largest": ("largest_score.py", "attention_and_largest"),
}
Q_LENS, KV_LENS = [150, 70], [200, 70]


def program_of(name):
    file, function = EXAMPLES[name]
    return runpy.run_path(str(FOLDER / file))[function]


def tables_for(arguments):
    """A twin's tables wrap around, and an example's have a row for each position."""
    tables, q = dict(arguments["program"].tables), arguments["q"]
    for name in tables.keys() & {"cos", "sin"}:
        tables[name] = tables[name][np.arange(max(KV_LENS)) % PERIOD]
    if "gates" in tables:
        arguments["program"].tables["gates"] = gates = tables["gates"].astype(q.dtype)
        positions = np.subtract(KV_LENS, Q_LENS)[:, None] + np.arange(q.shape[1])
        tables["gates"] = np.ascontiguousarray(gates.swapaxes(0, 1)[positions % PERIOD])
    return tables


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_launch_matches_float64(backend, name):
    arguments = sequences(Q_LENS, KV_LENS, mask="causal", program=name)
    tables = {key: backend.put(array) for key, array in tables_for(arguments).items()}
    kernel = backend.compile(
        q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal(), program=program_of(name)
    )
    results = backend.call(arguments, kernel, tables=tables)
    for number, out in enumerate(results if name == "largest" else [results]):
        assert_right(expected_for(arguments, output=number), backend.get(out))
    functions = [launch.function for launch in kernel.entries["long"].plan.launches]
    assert functions == ["clear_claimed", "attention"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_short(name):
    assert len((FOLDER / EXAMPLES[name][0]).read_text().splitlines()) < 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [("differential", "[0.2 0.8]"), ("rotated", "by 0.0"), ("gated", "keep 0.5 "), ("largest", "is [")],
)
def test_it_runs_as_a_script(name, words):
    command = [sys.executable, FOLDER / EXAMPLES[name][0]]
    assert words in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rotated", "gated"])
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_work_outside_the_loop_adds_little_to_it(target, name):
    plain, own = (
        attnc.compile(attnc.Attention(mask=attnc.masks.causal(), program=program), target)
        for program in (None, program_of(name))
    )
    assert own.report.spill_bytes == 0 and own.report.schedule.key_rows == plain.report.schedule.key_rows
    trips = [sum(mix.total() for mix in loops.softmax_loops(sass.code_of(x.cubin))) for x in (plain, own)]
    assert 0 < trips[1] <= 1.03 * trips[0]
