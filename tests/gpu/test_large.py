"""Sizes that the simulator would take too long over."""

import pytest

import attnc
from attnc.commands.verify.reference import reference

from ..support.backends import assert_right

pytestmark = pytest.mark.gpu


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def normal(gpu, *shapes):
    generator = gpu.torch.Generator(gpu.device).manual_seed(0)
    options = {"dtype": gpu.torch.bfloat16, "device": gpu.device, "generator": generator}
    return [gpu.torch.randn(shape, **options) for shape in shapes]


@pytest.mark.parametrize("q_len", [1, 66])
def test_more_sequences_than_a_grid_axis_holds(gpu, q_len):
    """Sequences repeat with a period that does not divide 65,536, so a wrapped index gives a wrong result."""
    period, repeats = 7, 9400
    arrays = normal(gpu, (period, q_len, 2, 64), (period, 9, 1, 64), (period, 9, 1, 64))
    out = attnc.attention(*(x.repeat(repeats, 1, 1, 1) for x in arrays))
    assert_right(reference(*arrays), out[:period])
    assert gpu.torch.equal(out, out[:period].repeat(repeats, 1, 1, 1))


def test_four_million_keys_all_visible(gpu):
    q, k, v = normal(gpu, (1, 3, 2, 64), (1, 2**22, 1, 64), (1, 2**22, 1, 64))
    q *= 4  # a few keys carry the weight, wherever they lie
    assert_right(reference(q, k, v), *attnc.attention(q, k, v, return_lse=True))


def test_long_causal_prefill_at_every_row(gpu):
    q, k, v = normal(gpu, (2, 4099, 8, 128), (2, 4099, 2, 128), (2, 4099, 2, 128))
    out, lse = attnc.attention(q, k, v, mask=attnc.masks.causal(), return_lse=True)
    expected = reference(q, k, v, mask=causal)
    # The first rows are much larger than the rest, and their tolerance would hide errors there.
    for rows in (expected.tokens < 512, expected.tokens >= 512):
        assert_right(expected.only(rows), out, lse)
