"""Decode for sm_80: in the simulator, and on any later GPU through its PTX."""

import pytest

from ..support.backends import on_sm_80
from ..support.inputs import decode

pytestmark = on_sm_80


@pytest.mark.memcheck
@pytest.mark.parametrize("num_splits", [None, 3, pytest.param(16, marks=pytest.mark.slow)])
def test_splits_with_sinks_and_empty_sequences(backend, num_splits):
    backend.check({**decode([520, 0, 1]), "num_splits": num_splits})


def test_lengths_around_page_and_tile_ends(backend):
    backend.check({**decode([15, 16, 17, 63, 64, 65, 129], q_len=3), "num_splits": 2})


def test_plans_need_nothing_that_came_with_hopper(backend):
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, max_q_len=1)
    entry = kernel.entries[next(name for name in kernel.entries if "split" in name)]
    assert {(launch.cluster, launch.overlaps) for launch in entry.plan.launches} == {(1, False)}
    assert ".target sm_80" in entry.ptx
