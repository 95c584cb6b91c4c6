"""FlashAttention's and FlashMLA's functions, against what their documentation says that they compute."""

import inspect
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import attnc
import attnc.torch
from attnc.commands.verify.reference import reference
from attnc.torch import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

from ..support.backends import assert_right
from .common import DEPTH, HEADS, KV_HEADS, compiled, integers, normal, qkv, quick, thorough

SHARED = "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0"
TRAINING = f"dropout_p=0.0 {SHARED} alibi_slopes=None deterministic=False return_attn_probs=False"
SIGNATURES = {
    "flash_attn_func": f"q k v {TRAINING}",
    "flash_attn_varlen_func": (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {TRAINING} block_table=None"
    ),
    "flash_attn_qkvpacked_func": f"qkv {TRAINING}",
    "flash_attn_kvpacked_func": f"q kv {TRAINING}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TRAINING}",
    "flash_attn_varlen_kvpacked_func": f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {TRAINING}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        f"cache_batch_idx=None cache_leftpad=None block_table=None {SHARED} rotary_interleaved=True "
        "alibi_slopes=None num_splits=0 return_softmax_lse=False"
    ),
    "flash_mla_with_kvcache": (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None "
        "softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None extra_k_cache=None "
        "extra_indices_in_kvcache=None topk_length=None extra_topk_length=None "
        "enable_batch_invariant=False cache=None"
    ),
}


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def ours(lse):
    """Their LSE of a row with no keys is +inf."""
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(attnc.torch, name)).parameters.values()
    shown = [str(parameter.replace(annotation=parameter.empty)).replace(" ", "") for parameter in parameters]
    assert shown == SIGNATURES[name].split()


@quick
@pytest.mark.parametrize("keys", [45, 12])
def test_causal_is_aligned_to_the_bottom_right(device, keys):
    q, k, v = qkv(device, keys=keys)
    out, lse, probabilities = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert_right(reference(q, k, v, mask=causal), out, ours(lse))
    assert probabilities.numel() == 0
    assert torch.equal(flash_attn_func(q, k, v, window_size=(-1, 0)), out)


@quick
@pytest.mark.parametrize(
    "options",
    [
        {"window_size": torch.tensor([-1, 0])},
        {"window_size": np.array([-1, 0]), "dropout_p": np.float32(0), "softcap": torch.tensor(0.0)},
        {"window_size": [np.int64(-5), torch.tensor(0)], "softmax_scale": torch.tensor(0.125)},
        {"causal": torch.tensor(True), "softmax_scale": np.float16(0.125), "softcap": -1},
        {"causal": np.True_, "softmax_scale": torch.tensor([0.125]), "window_size": (2**63 - 1, 9)},
        {"causal": 1, "dropout_p": torch.zeros(()), "return_attn_probs": np.False_},
    ],
)
def test_numbers_pairs_and_flags_of_any_type(device, options):
    q, k, v = qkv(device)
    expected = flash_attn_func(q, k, v, causal=True)
    assert torch.equal(flash_attn_func(q, k, v, **options), expected)
    options = {name: value for name, value in options.items() if name[0] not in "dr"}
    lengths = {"cache_seqlens": np.int32(45), "num_splits": torch.tensor(-1), "return_softmax_lse": 0}
    assert torch.equal(flash_attn_with_kvcache(q, k, v, **lengths, **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_size": None}, "window_size is not a pair"),
        ({"window_size": torch.tensor(3)}, "window_size is not a pair"),
        ({"window_size": (1.5, 0)}, r"window_size\[0\] is 1.5; give an integer"),
        ({"window_size": torch.tensor([1, 0.5])}, r"window_size\[1\] is tensor\(0.5"),
        ({"window_size": (None, 0)}, r"window_size\[0\] is None"),
        ({"window_size": ("1", 0)}, r"window_size\[0\] is '1'"),
        ({"softmax_scale": torch.ones(4)}, r"softmax_scale is an array of shape \[4\]; give a number"),
        ({"softmax_scale": "0.5"}, "softmax_scale is '0.5'"),
        ({"softcap": None}, "softcap is None"),
        ({"causal": np.ones((3, 3), bool)}, "causal is an array .* give True or False"),
        ({"dropout_p": torch.tensor(1.5)}, "dropout_p is 1.5; give a probability"),
    ],
)
def test_what_holds_no_number_is_refused(options, message):
    with pytest.raises(attnc.Error, match=message):
        flash_attn_func(*qkv(), **options)


@quick
@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (1, 2, 0)])
def test_the_output_is_laid_out_as_q(device, order):
    q, k, v = qkv(device)
    expected = flash_attn_func(q, k, v, causal=True)
    q = torch.empty_permuted(q.shape, (*order, 3), dtype=q.dtype, device=device).copy_(q)
    for function in (flash_attn_func, flash_attn_with_kvcache):
        out = function(q, k, v, causal=True)
        assert out.stride() == q.stride() and torch.equal(out, expected)


@quick
def test_no_keys(device):
    out, lse, _ = flash_attn_func(*qkv(device, keys=0), causal=True, return_attn_probs=True)
    assert not out.any() and (lse == math.inf).all()


@quick
def test_packed_keys_and_values(device):
    q, k, v = qkv(device)
    out, lse, _ = flash_attn_kvpacked_func(q, torch.stack([k, v], 2), 0.0, 0.2, True, return_attn_probs=True)
    assert_right(reference(q, k, v, mask=causal, scale=0.2), out, ours(lse))
    with pytest.raises(attnc.Error, match=r"kv has 4 axes; give \[batch, tokens, 2, heads, depth\]"):
        flash_attn_kvpacked_func(q, k)
    with pytest.raises(attnc.Error, match=r"qkv has shape .*; give \[total, 3, heads, depth\]"):
        flash_attn_varlen_qkvpacked_func(k[:, :2], integers([0, 2]), 2)


@thorough
def test_every_packed_function_passes_its_options_on(device):
    packed, slopes = normal(2, 20, 3, KV_HEADS, DEPTH, device=device), torch.rand(KV_HEADS).to(device)
    options = (0.0, 0.2, False, torch.tensor([7, 3]), 2.0, slopes, False, True)
    expected = reference(
        *packed.unbind(2),
        scale=0.2,
        mask=lambda b, h, i, j: (i - 7 <= j) & (j <= i + 3),
        score=lambda s, b, h, i, j: 2 * torch.tanh(s / 2) - slopes[h] * abs(i - j),
    )
    for out, lse, _ in (
        flash_attn_qkvpacked_func(packed, *options),
        compiled(flash_attn_qkvpacked_func, device)(packed, *options[:3], (7, 3), *options[4:]),
        flash_attn_kvpacked_func(packed[:, :, 0], packed[:, :, 1:], *options),
    ):
        assert out.is_contiguous()
        assert_right(expected, out, lse)
    flat, offsets = packed.flatten(0, 1), integers([0, 20, 40], device)
    for out, lse, _ in (
        flash_attn_varlen_qkvpacked_func(flat, offsets, 20, *options),
        flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 20, 20, *options),
    ):
        assert_right(expected, out.unflatten(0, (2, 20)), lse.unflatten(1, (2, 20)).transpose(0, 1))


@thorough
@pytest.mark.parametrize(("is_causal", "slopes_shape"), [(False, (HEADS,)), (True, (2, HEADS))])
def test_window_cap_and_alibi(device, is_causal, slopes_shape):
    q, k, v = qkv(device, depth=60)  # FlashAttention pads any depth
    slopes = torch.rand(slopes_shape).to(device)
    right = 0 if is_causal else 3
    expected = reference(
        q, k, v,
        mask=lambda b, h, i, j: (i - 7 <= j) & (j <= i + right),
        score=lambda s, b, h, i, j: 2 * torch.tanh(s / 2) - slopes.expand(2, -1)[b, h] * abs(i - j),
    )  # fmt: skip
    for function in (flash_attn_func, compiled(flash_attn_func, device)):
        out = function(q, k, v, 0.0, None, is_causal, (7, 3), 2.0, slopes)
        assert out.is_contiguous()
        assert_right(expected, out)


@thorough
@pytest.mark.parametrize("paged", [False, True])
def test_varlen(device, paged):
    q, (k, v) = normal(23, HEADS, DEPTH, device=device), normal(2, 96, KV_HEADS, DEPTH, device=device)
    cu_q, cu_k = integers([0, 3, 3, 23], device), integers([0, 30, 40, 55], device)
    where, table = {"cu_seqlens_k": cu_k}, None
    if paged:
        k, v = k.unflatten(0, (6, 16)), v.unflatten(0, (6, 16))
        table = integers([[4, 2], [0, 0], [5, 1]], device)
        where = {"page_table": table, "kv_lens": integers([30, 10, 15], device)}
    expected = reference(q, k, v, mask=causal, scale=0.2, cu_seqlens_q=cu_q, **where)
    for function in (flash_attn_varlen_func, compiled(flash_attn_varlen_func, device)):
        out, lse, _ = function(
            q,
            k,
            v,
            cu_q,
            cu_k,
            20,
            30,
            softmax_scale=0.2,
            causal=True,
            return_attn_probs=True,
            block_table=table,
        )
        assert lse.shape == (HEADS, 23)
        assert_right(expected, out, ours(lse))


def turned(token, angles, interleaved):
    """Rotate one token's `[heads, depth]` as complex numbers."""
    half, token = len(angles), token.double().clone()
    real, imaginary = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    if not interleaved:
        real, imaginary = slice(half), slice(half, 2 * half)
    product = torch.complex(token[:, real], token[:, imaginary]) * angles
    token[:, real], token[:, imaginary] = product.real, product.imag
    return token


class Step:
    """Three new tokens for two sequences, in a cache that holds NaN past their ends."""

    def __init__(self, device, storage):
        self.q, self.k, self.v = qkv(device, queries=3, keys=3)
        self.starts = [31, 5]
        self.pages = {"dense": [[0], [1]], "indexed": [[2], [0]], "paged": [[4, 1, 5], [2, 0, 3]]}[storage]
        self.size = 16 if storage == "paged" else 48
        self.caches = list(normal(2, 6, self.size, KV_HEADS, DEPTH, device=device))
        for b, start in enumerate(self.starts):
            for cache in self.caches:
                for position in range(start, 48):
                    cache[self.place(b, position)] = math.nan
        table = integers(self.pages, device)
        self.options = {
            "dense": {},
            "indexed": {"cache_batch_idx": table[:, 0]},
            "paged": {"block_table": table},
        }[storage] | {"cache_seqlens": integers(self.starts, device)}

    def place(self, b, position):
        return self.pages[b][position // self.size], position % self.size

    def pad(self, counts):
        """Put NaN before each sequence's start too."""
        for b, count in enumerate(counts):
            for cache in self.caches:
                for position in range(count):
                    cache[self.place(b, position)] = math.nan
        self.options["cache_leftpad"] = integers(counts, self.q.device)

    def check(self, function, q=None, k=None, mask=causal, **options):
        """`q` and `k` are what the rotary embedding should make of the new tokens."""
        after = [cache.clone() for cache in self.caches]
        for cache, new in zip(after, (self.k if k is None else k, self.v)):
            for b, start in enumerate(self.starts):
                for i in range(3):
                    cache[self.place(b, start + i)] = new[b, i]
        options = {"causal": True, "return_softmax_lse": True, **self.options, **options}
        out, lse = function(self.q, *self.caches, self.k, self.v, **options)
        last_place = 0 if k is None else 2**-7
        torch.testing.assert_close(self.caches, after, rtol=last_place, atol=0, equal_nan=True)
        assert self.options["cache_seqlens"].tolist() == self.starts
        where = {"page_table": integers(self.pages, out.device), "kv_lens": self.options["cache_seqlens"] + 3}
        if (padding := options.get("cache_leftpad")) is not None:
            after, mask = (
                [cache.nan_to_num() for cache in after],
                lambda b, h, i, j: (padding[b] <= j) & (j <= i),
            )
        assert_right(reference(self.q if q is None else q, *after, mask=mask, **where), out, ours(lse))


@quick
@pytest.mark.parametrize("is_compiled", [False, True])
def test_append_in_place(device, is_compiled):
    function = compiled(flash_attn_with_kvcache, device) if is_compiled else flash_attn_with_kvcache
    Step(device, "dense").check(function)


@thorough
@pytest.mark.parametrize("storage", ["indexed", "paged"])
def test_append_through_a_table(device, storage):
    Step(device, storage).check(flash_attn_with_kvcache)
    Step(device, storage).check(compiled(flash_attn_with_kvcache, device))


@thorough
@pytest.mark.parametrize(("interleaved", "is_causal"), [(True, True), (False, True), (True, False)])
def test_rotary(device, interleaved, is_causal):
    step, angles = Step(device, "dense"), torch.rand(48, 16).to(device) * 6
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    turns = torch.complex(cos.double(), sin.double())
    q, k = torch.empty_like(step.q), torch.empty_like(step.k)
    for b, start in enumerate(step.starts):
        for i in range(3):
            q[b, i] = turned(step.q[b, i], turns[start + i * is_causal], interleaved)
            k[b, i] = turned(step.k[b, i], turns[start + i], interleaved)
    options = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved, "causal": is_causal}
    step.check(flash_attn_with_kvcache, q, k, causal if is_causal else None, **options)


@quick
@pytest.mark.parametrize("storage", ["dense", "indexed", "paged"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=["plain", "by head", "by token"])
def test_left_padding_may_hold_nan(device, storage, order):
    step = Step(device, storage)
    like = {"dtype": torch.bfloat16, "device": device}
    step.caches = [torch.empty_permuted(x.shape, (*order, 3), **like).copy_(x) for x in step.caches]
    step.pad([17, 5])
    step.check(flash_attn_with_kvcache)


@thorough
@pytest.mark.parametrize("storage", ["dense", "paged"])
def test_left_padding_and_splits_compiled(device, storage):
    step = Step(device, storage)
    step.pad([17, 2])
    step.check(compiled(flash_attn_with_kvcache, device), num_splits=2)


@quick
def test_left_padding_of_a_whole_row_of_a_longer_cache(device):
    q, k, v = qkv(device, queries=3)
    padding = integers([7, 50], device)
    expected = reference(q, k[:, :40], v[:, :40], mask=lambda b, h, i, j: (padding[b] <= j) & (j <= i))
    for cache in (k, v):
        cache[0, :7] = cache[0, 40:] = cache[1] = math.nan
    options = {"cache_leftpad": padding, "causal": True, "return_softmax_lse": True}
    out, lse = flash_attn_with_kvcache(q, k[:, :40], v[:, :40], **options)
    assert_right(expected, out, ours(lse))


@quick
def test_a_step_is_invisible_to_autograd(device):
    step = Step(device, "dense")
    with torch.inference_mode():
        step.caches[0] = step.caches[0].clone()
    new = [x.clone().requires_grad_() for x in (step.q, step.k, step.v)]
    out = flash_attn_with_kvcache(new[0], *step.caches, *new[1:], causal=True, **step.options)
    assert not any(x.requires_grad for x in (out, *step.caches))
    assert torch.equal(step.caches[0][0, 31:34], step.k[0])


@quick
@pytest.mark.parametrize("length", [None, 30])
def test_cache_without_new_tokens(device, length):
    q, k, v = qkv(device)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True)
    assert_right(reference(q, k[:, :length], v[:, :length], mask=causal), out)


@pytest.mark.gpu
@pytest.mark.parametrize(("storage", "padding"), [("paged", None), ("dense", [17, 2]), ("indexed", [0, 5])])
def test_a_step_replays_in_a_cuda_graph(storage, padding):
    """Capture fails if anything waits for the host."""
    step, graph = Step("cuda", storage), torch.cuda.CUDAGraph()
    if padding:
        step.pad(padding)
    before, lengths = [cache.clone() for cache in step.caches], step.options["cache_seqlens"]
    options = {"causal": True, "return_softmax_lse": True, **step.options}
    lengths.zero_()
    flash_attn_with_kvcache(step.q, *step.caches, step.k, step.v, **options)
    with torch.cuda.graph(graph):
        result = flash_attn_with_kvcache(step.q, *step.caches, step.k, step.v, **options)
    lengths.copy_(integers(step.starts))
    for cache, old in zip(step.caches, before):
        cache.copy_(old)
    step.check(lambda *args, **options: graph.replay() or result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "v is None"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"cache_seqlens": 46}, "^cache_seqlens makes 48 the position of token 2 of sequence 0"),
        ({"cache_seqlens": -1}, "-1 the position"),
        ({"cache_seqlens": 49, "k": None, "v": None}, r"^cache_seqlens\[0\] is 49; k_cache holds"),
        ({"cache_batch_idx": integers([0, 6]), "k": None, "v": None}, r"^cache_batch_idx\[1.* is 6"),
        ({"softmax_scale": float("nan"), "k": None, "v": None}, "^softmax_scale is nan"),
        ({"cache_seqlens": torch.ones(2)}, "cache_seqlens is torch.float32"),
        ({"cache_batch_idx": integers([0, 6])}, "^cache_batch_idx makes 6 the page of token 0 of sequence 1"),
        ({"cache_batch_idx": integers([0, 1]), "block_table": integers([[0], [1]])}, "both given"),
        ({"v": normal(2, 3, KV_HEADS, DEPTH, dtype=torch.float16)}, "v is torch.float16"),
        ({"v": normal(2, 1, KV_HEADS, DEPTH)}, "v is"),
        ({"rotary_cos": normal(48, 16)}, "rotary_sin"),
        (
            {"rotary_cos": normal(32, 16), "rotary_sin": normal(32, 16)},
            "32 the position .* rotary_cos has 32 rows",
        ),
        ({"rotary_cos": normal(48, 16), "rotary_sin": normal(48, 16), "k": None, "v": None}, "new keys"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"cache_leftpad": integers([1])}, "cache_leftpad"),
        ({"cache_leftpad": torch.ones(2)}, "cache_leftpad is torch.float32"),
        ({"window_size": 5}, "window_size"),
        ({"num_splits": 1.5}, "num_splits is 1.5"),
        ({"softmax_scale": [1, 2]}, "softmax_scale"),
    ],
)
def test_a_refused_step_leaves_the_cache_alone(change, message):
    step = Step("cpu", "dense")
    before = [cache.clone() for cache in step.caches]
    with pytest.raises(attnc.Error, match=message):
        flash_attn_with_kvcache(step.q, *step.caches, **{"k": step.k, "v": step.v} | step.options | change)
    torch.testing.assert_close(step.caches, before, rtol=0, atol=0, equal_nan=True)


def mla_inputs(device):
    q, cache = normal(3, 2, 16, 576, device=device), normal(4, 64, 1, 576, device=device)
    table, lengths = integers([[3, 1], [0, 2], [0, 0]], device), integers([70, 9, 1], device)
    return q, cache, table, lengths, 512, *get_mla_metadata(lengths, 32, 1)


@thorough
@pytest.mark.parametrize("is_fp8", [False, True])
def test_flash_mla(device, is_fp8):
    q, rows, table, lengths, *rest = mla_inputs(device)
    cache = rows
    if is_fp8:
        cache, _ = attnc.pack_mla_cache(rows, "fp8_flashmla")
        data = cache.view(torch.uint8)
        scales = data[..., 512:528].contiguous().view(torch.float32).repeat_interleave(128, -1)
        latent = data[..., :512].contiguous().view(torch.float8_e4m3fn).float() * scales
        rows = torch.cat([latent, data[..., 528:].contiguous().view(torch.bfloat16).float()], -1)
    where = {"mask": causal, "page_table": table, "kv_lens": lengths}
    expected = reference(q, rows, rows[..., :512], **where)
    for function in (flash_mla_with_kvcache, compiled(flash_mla_with_kvcache, device)):
        out, lse = function(q, cache, table, lengths, *rest, causal=True, is_fp8_kvcache=is_fp8)
        assert_right(expected, out, ours(lse))

    sinks = torch.linspace(-2, 6, 16, device=device)
    options = {"causal": True, "is_fp8_kvcache": is_fp8, "attn_sink": sinks}
    sunk, same_lse = flash_mla_with_kvcache(q, cache, table, lengths, *rest, **options)
    assert_right(reference(q, rows, rows[..., :512], sinks=sinks, **where), sunk)
    assert torch.equal(same_lse, lse)


@thorough
@pytest.mark.parametrize(("heads", "kv_heads"), [(128, 8), (144, 1)])
def test_flash_mla_heads(device, heads, kv_heads):
    q, cache = normal(1, 2, heads, 576, device=device), normal(1, 64, kv_heads, 576, device=device)
    table, lengths = integers([[0]], device), integers([50], device)
    cache[:, 50:] = math.nan
    options = {"softmax_scale": torch.tensor(0.0625), "causal": np.True_}
    out, lse = flash_mla_with_kvcache(q, cache, table, lengths, np.int64(512), None, **options)
    expected = reference(q, cache[:, :50], cache[:, :50, :, :512], mask=causal, scale=0.0625)
    assert out.is_contiguous()
    assert_right(expected, out, ours(lse))


@pytest.mark.parametrize(
    "name", ["extra_k_cache", "extra_indices_in_kvcache", "topk_length", "extra_topk_length"]
)
def test_sparse_arguments_need_indices(name):
    with pytest.raises(attnc.Error, match=f"^{name} was given, but it goes with indices"):
        flash_mla_with_kvcache(*mla_inputs("cpu"), **{name: integers([0])})


def test_mla_formats_must_match():
    q, cache, table, lengths, *_ = mla_inputs("cpu")
    with pytest.raises(attnc.Error, match="head_dim_v"):
        flash_mla_with_kvcache(q, cache, table, lengths, 576, None)
    with pytest.raises(attnc.Error, match="16 heads and k_cache has 3"):
        flash_mla_with_kvcache(q, cache.expand(-1, -1, 3, -1), table, lengths, 512, None)
    with pytest.raises(attnc.Error, match="656"):
        flash_mla_with_kvcache(q, cache, table, lengths, 512, None, is_fp8_kvcache=True)
