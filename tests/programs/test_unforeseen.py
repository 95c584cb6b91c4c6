"""A program that nobody foresaw gets a default schedule that works."""

import numpy as np
import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.verify.programs import PROGRAMS
from attnc.compiler.targets import TARGETS

from ..support.inputs import sequences
from .unforeseen import UNFORESEEN, with_program

TYPES = [{}, {}, {"kv_dtype": "e4m3"}, {"dtype": "e4m3"}, {"dtype": "f32"}]
LAST_PASS = "lower-to-threads"


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("name", UNFORESEEN)
def test_program(backend, name):
    backend.check_program(with_program(sequences([70, 9], [100, 30], mask="causal"), UNFORESEEN[name]))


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
    "residual": [("sm_100a", {"head_dim": 256})],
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
        assert "llvm.func @attention" in Entries(spec, trace_spec(spec), TARGETS[target], None).ir(LAST_PASS)
