"""Every default schedule fits its target, at each depth past which the rules change it."""

import re
from itertools import product

import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.compiler.targets import TARGETS

DEPTHS = (64, 128, 192, 256, 512)


def forms():
    for kv_dtype, page_size, max_q_len in product((None, "e4m3"), (None, 16), (None, 1)):
        is_plain = not (kv_dtype or page_size or max_q_len)
        yield pytest.param(kv_dtype, page_size, max_q_len, marks=() if is_plain else pytest.mark.slow)


@pytest.mark.parametrize(("kv_dtype", "page_size", "max_q_len"), list(forms()))
@pytest.mark.parametrize(("depth", "v_depth"), list(product(DEPTHS, repeat=2)))
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_memory_is_allocated(target, depth, v_depth, kv_dtype, page_size, max_q_len):
    spec = attnc.Attention(
        head_dim=depth, v_head_dim=v_depth, kv_dtype=kv_dtype, page_size=page_size, max_q_len=max_q_len
    )
    allocated = Entries(spec, trace_spec(spec), TARGETS[target], None).ir("allocate-smem")
    for memory in ("smem_bytes", "tmem_columns"):
        available, *used = map(int, re.findall(rf"{memory} = (\d+)", allocated))  # the target's comes first
        assert 0 < max(used) <= available if available else not used
