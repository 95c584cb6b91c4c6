"""Small kernels under the written-out schedules, so that tuning the defaults moves none of these tests."""

from functools import cache

from attnc import masks
from attnc.commands.explain.stages import Inputs

from ..compiler.baselines import BLACKWELL, HOPPER, compile_with

SCHEDULES = {"sm_100a": BLACKWELL, "sm_90a": HOPPER}


def inputs_of(kernel):
    return Inputs(*kernel._entries.inputs(kernel._entries.main))


@cache
def causal(target, **fields):
    """128 rows by 64 keys, of depth 64, with two query heads and one KV head."""
    return compile_with(SCHEDULES[target].replace(**fields), target, mask=masks.causal())
