"""Every program of the catalog, with each way to store and split its keys, each type, and odd depths."""

import pytest

from attnc.commands.verify.programs import HALVE_DEPTHS, PROGRAMS

from ..support.backends import on_other_targets
from ..support.inputs import sequences

SHAPES = [{"depth": 72}, {"depth": 96, "dtype": "e4m3"}, {"depth": 256}, {"dtype": "f32"}, {"depth": 512}]


def served(name):
    fields = {"heads": 4, "depth": 128, "ragged": True, "page_size": 16, "sinks": name != "linear"}
    return sequences([3, 1], [300, 70], **fields, mask="causal", program=name) | {"num_splits": 3}


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_split_keys_over_pages(backend, name):
    backend.check_program(served(name))


@pytest.mark.slow
@on_other_targets
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_targets(backend, name):
    backend.check_program(served(name))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_padded_batch_of_other_depths_and_types(backend, name):
    shape = SHAPES[list(PROGRAMS).index(name) % len(SHAPES)]
    shape = {"depth": 80} if name in HALVE_DEPTHS and shape == SHAPES[0] else shape
    backend.check_program(sequences([70, 9], [100, 30], **shape, mask="causal", program=name))


@pytest.mark.slow
@on_other_targets
@pytest.mark.parametrize("depth", [256, 512])
def test_deep_computed_queries_on_other_targets(backend, depth):
    backend.check_program(sequences([70, 9], [100, 30], depth=depth, mask="causal", program="rotated"))
