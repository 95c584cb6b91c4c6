"""Prefill chunks and decodes in one call, from two queues."""

from functools import cache

import pytest

import attnc
from attnc.runtime.simulation import simulating

from ..support.backends import Simulator, assert_same_bits
from ..support.inputs import SERVED, sequences

pytestmark = pytest.mark.slow
BATCHES = {
    "chunks first": ([150, 70, 1, 1, 1], [300, 70, 9, 200, 0]),
    "scattered, past a warp's lanes": ([1, 0, 90, *[1] * 31, 70, 2], [5, 9, 400, *[3] * 31, 100, 300]),
    "only decodes": ([1, 1, 4], [300, 5, 40]),
    "only a chunk": ([100], [130]),
}


@cache
def kernel_for(target, split_keys, two_queues=True, **changes):
    fields = {"q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "ragged": True, "sinks": True}
    spec = attnc.Attention(**fields, mask=attnc.masks.causal())
    default = attnc.compile(spec, target).report.schedule
    return attnc.compile(
        spec, target, default.replace(split_keys=split_keys, two_queues=two_queues, **changes)
    )


def batch(name):
    return sequences(*BATCHES[name], **SERVED, ragged=True)


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("splits", [1, 3])
def test_every_item_is_done(backend, name, splits):
    backend.check(batch(name) | {"num_splits": splits}, kernel=kernel_for(backend.target, splits > 1))


class Sized(Simulator):
    def __init__(self, sm_count):
        super().__init__("sm_90a")
        self.sm_count = sm_count

    def surroundings(self):
        return simulating(sm_count=self.sm_count, progress=False)


@pytest.mark.parametrize("sm_count", [1, 2, 5])
def test_the_order_changes_no_bit(sm_count):
    arguments = batch("chunks first")
    in_order, overlapped = (
        Sized(sm_count).run(arguments, kernel_for("sm_90a", False, x)) for x in (False, True)
    )
    for one, other in zip(in_order, overlapped, strict=True):
        assert_same_bits(one, other)


@pytest.mark.parametrize("fields", [{"work_queue": "static"}, {"share_gap": 1}], ids=str)
def test_other_ways_to_deal_items_overrule_it(fields):
    changed = kernel_for("sm_90a", True, **fields)
    assert not any("claimed_short" in formula for formula in changed._entries.main_entry().plan.formulas())
    Sized(4).check(batch("chunks first"), kernel=changed)
