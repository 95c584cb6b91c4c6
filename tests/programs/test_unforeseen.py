"""A program that nobody foresaw gets a default schedule that works."""

import re

import numpy as np
import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.verify.programs import PROGRAMS
from attnc.compiler.targets import TARGETS
from attnc.errors import CompileError

from ..support.inputs import sequences
from .unforeseen import UNFORESEEN, with_program

TYPES = [{}, {}, {"kv_dtype": "e4m3"}, {"dtype": "e4m3"}, {"dtype": "f32"}]
LAST_PASS = "lower-to-threads"
NO_ROOM = re.compile(r"SMEM needs \d+ bytes|needs at least \d+ registers")
# docs/limits.md: at depth 512, the mma.sync targets may have no room for these.
CROWDED = {"subtracted", "two values", "swapped", "retention", "three_temperatures"}
CROWDED_IN_FP32 = {"rotated", "rotated keys", "partly_rotated", "exponential values", "table of values"}
CROWDED_IN_FP32 |= {"differential", "linear", "middle_values", "odd_slices", "variance", "local_and_global"}
CROWDED_IN_FP32 |= {"layer_norms", "laser", "clipped"}


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("name", UNFORESEEN)
def test_program(backend, name):
    backend.check_program(with_program(sequences([70, 9], [100, 30], mask="causal"), UNFORESEEN[name]))


@pytest.mark.slow
def test_deep_values_that_are_scored_too(backend):
    arguments = sequences([70, 9], [200, 30], depth=512, mask="causal")
    backend.check_program(with_program(arguments, UNFORESEEN["product_of_scores"]))


@pytest.mark.slow
def test_decode_whose_output_reduces_queries_of_an_odd_depth(backend):
    backend.check_program(sequences([1, 1], [300, 70], depth=96, page_size=16, program="residual"))


def random_forms(random, count):
    for _ in range(count):
        fields = {"head_dim": random.choice([64, 96, 128, 192, 256, 512]), **random.choice(TYPES)}
        yield random.choice(list(TARGETS)), fields | random.choice([{}, {"max_q_len": 1, "page_size": 16}])


# Each of these once got a schedule that the passes refused.
ONCE_REFUSED = {
    "clipped": [("sm_90a", {"head_dim": 512})],
    "cosine": [
        ("sm_100a", {"head_dim": 192, "kv_dtype": "e4m3"}),
        ("sm_90a", {"head_dim": 96, "dtype": "e4m3"}),
    ],
    "partly_rotated": [("sm_120a", {"head_dim": 192})],
    "product_of_scores": [("sm_90a", {"head_dim": 512})],
    "residual": [
        ("sm_100a", {"head_dim": 256}),
        ("sm_90a", {"head_dim": 96, "max_q_len": 1, "page_size": 16}),
    ],
    "rotated": [("sm_120a", {"head_dim": 128, "max_q_len": 1, "page_size": 16})],
}


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        *((name, 0) for name in ONCE_REFUSED),
        *(pytest.param(name, 3, marks=pytest.mark.slow) for name in (*PROGRAMS, *UNFORESEEN)),
    ],
)
def test_the_passes_take_the_default_schedule(name, draws, random_for):
    for target, fields in random_forms(random_for(name), draws) if draws else ONCE_REFUSED[name]:
        arguments = sequences([1], [1], depth=fields["head_dim"], program=name if name in PROGRAMS else None)
        twins = (arguments if name in PROGRAMS else with_program(arguments, UNFORESEEN[name]))["program"]
        spec = attnc.Attention(**fields, mask=attnc.masks.causal(), program=twins.build(np.asarray))
        try:
            code = Entries(spec, trace_spec(spec), TARGETS[target], None).ir(LAST_PASS)
        except CompileError as error:
            is_crowded = name in CROWDED or (name in CROWDED_IN_FP32 and fields.get("dtype") == "f32")
            is_tight = TARGETS[target].mma == "mma_sync" and fields["head_dim"] > 256
            if not (is_crowded and is_tight and NO_ROOM.search(str(error))):
                raise
        else:
            assert "llvm.func @attention" in code
