"""FlashMLA's sparse calls."""

import math
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

import attnc
from attnc.commands.verify.latent import mla_reference
from attnc.torch import flash_mla_sparse_fwd, flash_mla_with_kvcache

from ..support.backends import assert_right
from .common import assert_as_accurate, compiled, integers, normal, thorough

HEADS = 16


def sinks_on(device):
    return torch.tensor([-math.inf, math.inf, *range(HEADS - 2)], device=device)


def with_minus_infinity(lse):
    return lse.masked_fill(lse == math.inf, -math.inf)


def assert_sunk(expected, out, sinks):
    """The sink scales the output, and is no part of the LSE."""
    lse = torch.from_numpy(expected.lse)
    kept = torch.sigmoid(lse - sinks.cpu()).masked_fill(lse == -math.inf, 0).numpy()[..., None]
    assert_right(replace(expected, out=expected.out * kept, baseline=expected.baseline * kept), out)


@thorough
@pytest.mark.parametrize(
    ("cache", "extra_cache"),
    [("fp8_flashmla", None), ("fp8_flashmla_v4", None), ("fp8_flashmla_v41", "nvfp4_flashmla_v41")],
)
def test_sparse_decode(device, cache, extra_cache):
    depth = 576 if cache == "fp8_flashmla" else 512
    q, sinks = normal(3, 2, HEADS, depth, device=device), sinks_on(device)
    main, extra = (
        attnc.pack_mla_cache(normal(*pages, depth, device=device), name)[0][:, :, None]
        for pages, name in (((3, 64), cache), ((20, 2), extra_cache or cache))
    )
    lists = [torch.randint(-1, slots, (3, 2, 64), dtype=torch.int32, device=device) for slots in (192, 40)]
    lengths = integers([50, 0, 64], device), integers([3, 0, 64], device)
    second = {"extra_kv_cache": extra, "extra_indices": lists[1], "extra_index_lens": lengths[1]}
    second["extra_cache"] = extra_cache
    expected = mla_reference(q, main, cache=cache, indices=lists[0], index_lens=lengths[0], **second)
    for function in (flash_mla_with_kvcache, compiled(flash_mla_with_kvcache, device)):
        arguments = (None, None, 512, None, None, None, False, True, lists[0])
        out, lse = function(q, main, *arguments, None, extra, lists[1], *lengths)
        assert_right(expected, out, with_minus_infinity(lse))
        assert (lse[1] == math.inf).all()
        sunk, same_lse = function(q, main, *arguments, sinks, extra, lists[1], *lengths)
        assert_sunk(expected, sunk, sinks)
        torch.testing.assert_close(same_lse, lse)


@thorough
def test_sparse_prefill(device):
    q, kv, sinks = normal(5, HEADS, 576, device=device), normal(90, 1, 576, device=device), sinks_on(device)
    indices = torch.randint(-9, 99, (5, 1, 70), dtype=torch.int32, device=device)
    lengths = integers([70, 0, 3, 69, 64], device)
    lists = {"indices": indices.transpose(0, 1), "index_lens": lengths[None]}
    expected = mla_reference(q[None], kv, cache="bf16", scale=0.05, **lists)
    counts = (indices >= 0) & (indices < 90) & (torch.arange(70, device=device) < lengths[:, None, None])
    scores = (q.float() @ kv[indices[:, 0].clamp(0, 89), 0].float().mT * 0.05).masked_fill(~counts, -math.inf)
    for function in (flash_mla_sparse_fwd, compiled(flash_mla_sparse_fwd, device)):
        out, highest, lse = function(q, kv, indices, 0.05, 512, sinks, lengths)
        assert_sunk(expected, out[None], sinks)
        torch.testing.assert_close(highest, scores.amax(-1), rtol=0, atol=1e-3)
        torch.testing.assert_close(with_minus_infinity(lse), scores.logsumexp(-1), rtol=0, atol=1e-3)
        assert (lse[1] == math.inf).all()


def test_refusals():
    q, kv, indices = normal(5, HEADS, 576), normal(90, 1, 576), torch.zeros(5, 1, 8, dtype=torch.int32)
    with pytest.raises(attnc.Error, match=r"give \[keys, 1, depth\] and \[5, 1, n\]"):
        flash_mla_sparse_fwd(q, kv, indices[:4], 0.05)
    with pytest.raises(attnc.Error, match="^kv is f32"):
        flash_mla_sparse_fwd(q, kv.float(), indices, 0.05)
    with pytest.raises(attnc.Error, match="^causal is set"):
        flash_mla_with_kvcache(
            q[None], kv[None], None, None, 512, None, causal=True, indices=indices[None, :, 0]
        )


@thorough
@pytest.mark.parametrize("through", ["operator", "drop-in"])
def test_gradients(device, through):
    """The last token lists nothing."""
    indices = torch.randint(-3, 15, (3, 1, 20), dtype=torch.int32, device=device)
    indices[-1] = -1
    inputs = normal(3, HEADS, 128), normal(12, 1, 128), torch.randn(HEADS)
    d_out, d_lse = normal(3, HEADS, 64, device=device), torch.randn(2, HEADS, device=device)

    def plain(q, kv, sinks):
        keys = kv[indices[:2, 0].clamp(0, 11), 0]
        scores = (q[:2] @ keys.mT * 0.1).masked_fill((indices[:2] < 0) | (indices[:2] > 11), -math.inf)
        logits = torch.cat([scores, sinks[:, None].expand(2, -1, -1).to(q.dtype)], -1)
        lse = (logits if through == "operator" else scores).to(sinks.dtype).logsumexp(-1)
        return torch.cat([logits.softmax(-1)[..., :-1] @ keys[..., :64], 0 * q[2:, :, :64]]), lse

    def ours(q, kv, sinks):
        if through == "drop-in":
            out, _, lse = flash_mla_sparse_fwd(q, kv, indices, 0.1, 64, sinks)
            return out, lse[:2]
        options = {"indices": indices.transpose(0, 1), "sinks": sinks, "v_head_dim": 64, "return_lse": True}
        out, lse = attnc.torch.mla_decode(q[None], kv, None, None, scale=0.1, **options)
        return out[0], lse[0].T[:2]

    def gradients(function, dtype=None):
        leaves = [each.to(device, dtype).requires_grad_() for each in inputs]
        out, lse = function(*leaves)
        return torch.autograd.grad((out, lse), leaves, (d_out.to(out.dtype), d_lse.to(lse.dtype)))

    exact, baseline = gradients(plain, torch.float64), gradients(plain)
    for function in (ours, compiled(ours, device)):
        for each in zip(gradients(function), exact, baseline, strict=True):
            assert_as_accurate(*each, factor=3)
