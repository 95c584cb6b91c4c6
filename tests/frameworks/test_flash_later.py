"""The drop-ins for FlashAttention-3 and -4."""

import inspect

import pytest

torch = pytest.importorskip("torch")

import attnc
from attnc.commands.verify.reference import reference
from attnc.torch import fa3, fa4

from ..support.backends import assert_right
from .common import (
    DEPTH,
    HEADS,
    KV_HEADS,
    assert_as_accurate,
    compiled,
    integers,
    normal,
    qkv,
    quick,
    thorough,
)
from .test_flash import Step, causal, turned

DESCALES = "q_descale=None k_descale=None v_descale=None"
LOCAL = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TUNING = "num_splits=1 pack_gqa=None deterministic=False"
OF_3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {LOCAL} {TUNING} sm_margin=0 return_attn_probs=False"
)
OF_4 = (
    f"softmax_scale=None causal=False window_size=(None,None) learnable_sink=None softcap=0.0 {TUNING} "
    "score_mod=None score_mod_bwd=None mask_mod=None"
)
LAST_OF_4 = "gather_bwd_recompute_p=False gather_bwd_token_chunk=None config=None scales=None"
SIGNATURES = {
    fa3.flash_attn_func: f"q k v {OF_3}",
    fa3.flash_attn_varlen_func: (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None {OF_3}"
    ),
    fa3.flash_attn_qkvpacked_func: (
        f"qkv softmax_scale=None causal=False {DESCALES} {LOCAL} deterministic=False num_heads_q=None "
        "sm_margin=0 return_attn_probs=False"
    ),
    fa3.flash_attn_with_kvcache: (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {LOCAL} "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False"
    ),
    fa3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
    fa4.flash_attn_func: (
        f"q k v qv=None gather_kv_indices=None {OF_4} aux_tensors=None aux_scalars=None "
        f"block_sparse_tensors=None block_sparse_tensors_bwd=None return_lse=False {LAST_OF_4}"
    ),
    fa4.flash_attn_varlen_func: (
        "q k v qv=None cu_seqlens_q=None cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None "
        f"min_seqlen_k=None seqused_q=None seqused_k=None gather_kv_indices=None page_table=None {OF_4} "
        "block_sparse_tensors=None aux_tensors=None aux_scalars=None return_lse=False "
        f"scheduler_metadata=None seqlen_k_per_split=None disable_scheduler_metadata=False {LAST_OF_4}"
    ),
}


def test_signatures():
    for function, wanted in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == wanted.split()


@quick
def test_dense_calls(device):
    q, k, v = qkv(device, queries=50)  # five rows have no key
    ignored = torch.full((2, KV_HEADS), 3.0, device=device)
    expected = reference(q, k, v, mask=causal)
    assert_right(
        expected, *fa3.flash_attn_func(q, k, v, causal=True, k_descale=ignored, return_attn_probs=True)
    )
    assert_right(expected, *fa4.flash_attn_func(q, k, v, window_size=(None, 0), return_lse=True))
    assert fa4.flash_attn_func(q, k, v, causal=True)[1] is None
    out = fa3.flash_attn_qkvpacked_func(torch.cat([q[:, 5:], k, v], 2), causal=True, num_heads_q=HEADS)
    assert_right(reference(q[:, 5:], k, v, mask=causal), out)


@thorough
def test_chunks_windows_caps_and_sinks(device):
    (q, k, v), sinks = qkv(device), normal(HEADS, device=device)
    functions = {
        "mask": lambda b, h, i, j: (i // 16 == j // 16) & (j >= i - 9),
        "score": lambda s, *_: s.tanh(),
    }
    for function in (fa3.flash_attn_func, compiled(fa3.flash_attn_func, device)):
        out = function(q, k, v, window_size=(9, -1), attention_chunk=16, softcap=1.0)
        assert_right(reference(q, k, v, **functions), out)
    result = fa4.flash_attn_func(q, k, v, causal=True, learnable_sink=sinks, return_lse=True)
    assert_right(reference(q, k, v, mask=causal, sinks=sinks), *result)


@thorough
def test_fp8_with_a_descale_for_each_sequence(device):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in qkv(device))
    scales = torch.rand(3, 2, KV_HEADS, device=device) + 0.5
    wide = [
        x.double() * s.repeat_interleave(x.shape[2] // KV_HEADS, 1)[:, None, :, None]
        for x, s in zip((q, k, v), scales)
    ]
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in wide), enable_gqa=True
    )
    out = fa3.flash_attn_func(q, k, v, None, False, None, *scales)
    assert out.dtype == torch.bfloat16 and (out - exact.transpose(1, 2)).norm() < 2**-4 * exact.norm()
    assert torch.equal(fa4.flash_attn_func(q, k, v, scales=fa4.TensorwiseScales(*scales))[0], out)


@thorough
@pytest.mark.parametrize("form", ["ragged", "paged", "dense queries"])
def test_sequences_that_use_part_of_their_room(device, form):
    q, k, v = qkv(device, keys=48)
    q_lens, kv_lens = integers([20, 7], device), integers([30, 41], device)
    for x in (k, v):
        x[0, 30:] = x[1, 41:] = torch.nan
    expected = reference(q, k, v, mask=causal, q_lens=q_lens, kv_lens=kv_lens)
    where, keys = {"cu_seqlens_k": integers([0, 48, 96], device)}, [x.flatten(0, 1) for x in (k, v)]
    if form == "paged":
        where, keys = (
            {"page_table": integers([[0, 1, 2], [3, 4, 5]], device)},
            [x.unflatten(0, (6, 16)) for x in keys],
        )
    if form != "dense queries":
        q, where = (
            q.flatten(0, 1),
            where | {"cu_seqlens_q": integers([0, 20, 40], device), "max_seqlen_q": 20},
        )
    used = {"seqused_q": q_lens, "seqused_k": kv_lens, "causal": True}
    out, lse = fa4.flash_attn_varlen_func(q, *keys, **where, **used, return_lse=True)
    if form == "ragged":
        assert torch.equal(fa3.flash_attn_varlen_func(q, *keys, **where, max_seqlen_k=48, **used), out)
    if form != "dense queries":
        out, lse = out.unflatten(0, (2, 20)), lse.unflatten(1, (2, 20)).transpose(0, 1)
    assert_right(expected, out, lse)


@thorough
def test_gradients(device):
    tensors, d_out = (
        [x.requires_grad_() for x in qkv(device, keys=20)],
        normal(2, 20, HEADS, DEPTH, device=device),
    )

    def plain(dtype):
        q, k, v = (x.to(dtype).transpose(1, 2) for x in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out.transpose(1, 2), tensors, d_out.to(dtype))

    for out in (fa3.flash_attn_func(*tensors, causal=True), fa4.flash_attn_func(*tensors, causal=True)[0]):
        for ours, exact in zip(torch.autograd.grad(out, tensors, d_out), plain(torch.float64)):
            assert (ours.double() - exact).norm() < 2**-7 * exact.double().norm()


@quick
@pytest.mark.parametrize("storage", ["dense", "paged"])
def test_a_step(device, storage):
    def step(*arrays, block_table=None, **options):
        out, lse, *rest = fa3.flash_attn_with_kvcache(*arrays, page_table=block_table, **options)
        assert rest == [None, None]
        return out, lse

    Step(device, storage).check(step)


@thorough
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_ragged_step_that_rotates_from_positions_of_its_own(device, is_causal):
    step, angles, firsts = Step(device, "paged"), torch.rand(48, 16).to(device) * 6, [2, 40]
    cos, sin = angles.cos(), angles.sin()
    q, k = torch.empty_like(step.q), torch.empty_like(step.k)
    for b, first in enumerate(firsts):
        for i in range(3):
            q[b, i] = turned(step.q[b, i], torch.complex(cos, sin)[first + i * is_causal], True)
            k[b, i] = turned(step.k[b, i], torch.complex(cos, sin)[first + i], True)

    def ragged(q, k_cache, v_cache, k, v, block_table, **options):
        q, k, v = (torch.cat([x.flatten(0, 1), x[0]]) for x in (q, k, v))  # with tokens past the last offset
        starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), integers([0, 3, 6], device))
        where = {"page_table": block_table, "rotary_seqlens": integers(firsts, device), "max_seqlen_q": 3}
        out, lse, *_ = fa3.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, None, cos, sin, **starts | where | options
        )
        return out[:6].unflatten(0, (2, 3)), lse[:, :6].unflatten(1, (2, 3)).transpose(0, 1)

    step.check(ragged, q, k, causal if is_causal else None, causal=is_causal)


@thorough
@pytest.mark.parametrize(("v_depth", "kv_heads"), [(512, 1), (64, 2)])
def test_qv(device, v_depth, kv_heads):
    q, cache = (
        normal(2, 2, 16, v_depth + 64, device=device),
        normal(3, 64, kv_heads, v_depth + 64, device=device),
    )
    table, lengths = integers([[2, 0], [1, 1]], device), integers([70, 9], device)
    (qv, rotary), (v, k) = q.split([v_depth, 64], -1), cache.split([v_depth, 64], -1)
    expected = reference(q, cache, v, mask=causal, page_table=table, kv_lens=lengths)
    options = {"qv": qv, "page_table": table, "causal": True}
    assert_right(expected, fa3.flash_attn_with_kvcache(rotary, k, v, cache_seqlens=lengths, **options))
    out, lse = fa4.flash_attn_varlen_func(
        rotary, k.clone(), v, seqused_k=lengths, **options, return_lse=True, num_splits=0
    )
    assert_right(expected, out, lse.transpose(1, 2))


@thorough
def test_combine(device):
    outs, lses = (
        normal(3, 2, 5, HEADS, DEPTH, device=device).float(),
        normal(3, 2, 5, HEADS, device=device).float(),
    )
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    exact = (outs.double() * lses.double().softmax(0)[..., None]).sum(0)
    assert_as_accurate(out, exact, exact.bfloat16())
    torch.testing.assert_close(lse, lses.logsumexp(0))


@pytest.mark.parametrize(
    "name", ["score_mod", "mask_mod", "block_sparse_tensors", "gather_kv_indices", "scales"]
)
def test_what_attnc_lacks_is_refused_by_name(name):
    for function in (fa4.flash_attn_func, fa4.flash_attn_varlen_func):
        with pytest.raises(attnc.Error, match=f"^{name}.* is not supported"):
            function(*qkv(), **{name: object()})
