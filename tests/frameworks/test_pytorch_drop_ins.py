"""`scaled_dot_product_attention` and `flex_attention`, against PyTorch's own."""

import inspect
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.attention import flex_attention as flex

import attnc
from attnc.torch import flex_attention, scaled_dot_product_attention

from .common import HEADS, assert_as_accurate, compiled, heads_first, integers, normal, qkv, quick, thorough


def plain(q, k, v, visible=True, added=0.0, change=lambda s: s):
    """Attention in the inputs' type, with nothing kept wider: the accuracy rule's baseline."""
    if k.ndim > 2 and q.ndim > 2 and q.shape[-3] > 1:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = change(q @ k.mT * q.shape[-1] ** -0.5).add(added).to(q.dtype)
    weights = torch.where(torch.as_tensor(visible, device=q.device), scores, -math.inf).softmax(-1)
    return weights.nan_to_num(0) @ v


def check_sdpa(q, k, v, mask=None, function=scaled_dot_product_attention, **options):
    wide = mask if mask is None or mask.dtype == torch.bool else mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), wide, **options
        )
    if options.get("is_causal"):
        baseline = plain(q, k, v, torch.ones(q.shape[-2], k.shape[-2]).tril() > 0)
    else:
        baseline = plain(q, k, v, **{} if mask is None else {"visible" if wide is mask else "added": mask})
    out = function(q, k, v, mask, **options)
    assert out.dtype == q.dtype
    assert_as_accurate(out, exact, baseline, 2 if wide is mask else 3)
    return out


@quick
def test_sdpa_is_causal_from_the_top_left(device):
    q, k, v = qkv(device)
    assert check_sdpa(*heads_first(q, k, v), is_causal=True, enable_gqa=True).is_contiguous()
    views = [x.transpose(1, 2) for x in (q, k, v)]
    function = compiled(scaled_dot_product_attention, device)
    assert (
        check_sdpa(*views, function=function, is_causal=True, enable_gqa=True).transpose(1, 2).is_contiguous()
    )


@quick
@pytest.mark.parametrize(
    "make_query",
    [
        lambda q: q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
        lambda q: q.permute(1, 0, 2, 3).contiguous().permute(1, 0, 2, 3),
        lambda q: torch.stack([q.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
        lambda q: q.transpose(1, 2).contiguous().transpose(1, 2)[:1].expand_as(q),
        lambda q: q.transpose(1, 2).contiguous().mT.contiguous().mT.transpose(1, 2),
        lambda q: q[0].transpose(0, 1).contiguous().transpose(0, 1),
    ],
    ids=["tokens outside", "heads outside", "packed", "expanded", "strided depth", "no batch"],
)
def test_sdpa_output_has_pytorchs_strides(device, make_query):
    q, k, v = heads_first(*qkv(device))
    q, options = make_query(q), {"is_causal": True, "enable_gqa": True}
    theirs = torch.nn.functional.scaled_dot_product_attention(q.cpu(), k.cpu(), v.cpu(), **options)
    assert check_sdpa(q, k, v, **options).stride() == theirs.stride()


@thorough
@pytest.mark.parametrize("depth", [64, 60])
def test_compiled_sdpa_output_can_be_viewed_as_the_query(device, depth):
    def layer(q, k, v):
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.permute(2, 0, 1, 3).view(-1, HEADS * depth)

    function = compiled(layer, device)
    for queries in (20, 23, 27):  # the second makes the sizes symbolic
        inputs = [x.transpose(0, 1).contiguous() for x in qkv(device, queries=queries, depth=depth)]
        assert torch.equal(function(*inputs), layer(*inputs))


@quick
def test_sdpa_never_reads_keys_after_the_last_causal_query(device):
    q, k, v = heads_first(*qkv(device))
    expected = check_sdpa(q, k, v, is_causal=True, enable_gqa=True)
    k[:, :, 20:] = v[:, :, 20:] = math.nan
    out = scaled_dot_product_attention(
        q, k, v, None, np.float32(0), 1, scale=torch.tensor(0.125), enable_gqa=1
    )
    assert torch.equal(out, expected)


@quick
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 4, 20, 64), (2, 2, 0, 64), (2, 2, 0, 64)),
        ((2, 4, 0, 64), (2, 2, 9, 64), (2, 2, 9, 64)),
        ((0, 4, 20, 64), (0, 2, 9, 64), (0, 2, 9, 64)),
        ((2, 0, 20, 64), (2, 0, 9, 64), (2, 0, 9, 64)),
        ((2, 4, 20, 64), (2, 2, 9, 64), (2, 2, 9, 0)),
    ],
    ids=["keys", "queries", "batch", "heads", "value depth"],
)
def test_sdpa_with_an_empty_axis(device, shapes):
    inputs = [normal(*shape, device=device) for shape in shapes]
    out = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    assert out.shape == (*shapes[0][:3], shapes[2][3]) and not out.any()


@thorough
def test_sdpa_with_no_depth_averages_the_values(device):
    q, k, v = heads_first(*qkv(device))
    out = scaled_dot_product_attention(q[..., :0], k[..., :0], v, enable_gqa=True)
    assert_as_accurate(out, plain(q.double() * 0, k.double(), v.double()), plain(q * 0, k, v))


def check_mask_with_is_causal(device, mask):
    q, k, v = heads_first(*qkv(device))
    causal = torch.ones(20, 45, device=device).tril() > 0
    both = mask & causal if mask.dtype == torch.bool else torch.where(causal, mask, -math.inf)

    def function(q, k, v, _, **options):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=True, **options)

    check_sdpa(q, k, v, both, function, enable_gqa=True)


@quick
def test_sdpa_applies_padding_and_is_causal(device):
    check_mask_with_is_causal(
        device, torch.arange(45).to(device) >= integers([0, 7], device).view(2, 1, 1, 1)
    )


@thorough
@pytest.mark.parametrize("shape", [(20, 45), (HEADS, 20, 1)], ids=str)
def test_sdpa_applies_any_mask_and_is_causal(device, shape):
    check_mask_with_is_causal(device, torch.rand(shape).to(device) > 0.3)
    check_mask_with_is_causal(device, normal(*shape, device=device))


@quick
def test_sdpa_takes_causal_bias_objects(device):
    q, k, v = heads_first(*qkv(device))
    for make, diagonal in ((bias.causal_upper_left, 0), (bias.causal_lower_right, 25)):
        visible = torch.ones(20, 45).tril(diagonal) > 0
        out = scaled_dot_product_attention(q, k, v, make(20, 45), enable_gqa=True)
        assert_as_accurate(out, plain(q.double(), k.double(), v.double(), visible), plain(q, k, v, visible))


@quick
@pytest.mark.parametrize(
    "shapes",
    [
        ((4, 20, 64), (2, 45, 64), (2, 45, 64)),
        ((3, 2, 4, 20, 64), (2, 2, 45, 64), (1, 1, 2, 45, 64)),
        ((2, 4, 20, 64), (2, 2, 45, 64), (2, 1, 45, 64)),
        ((2, 4, 20, 60), (2, 2, 45, 60), (2, 2, 45, 57)),
    ],
    ids=["no batch", "broadcast batches", "fewer values", "odd depths"],
)
def test_sdpa_shapes(device, shapes):
    check_sdpa(*(normal(*shape, device=device) for shape in shapes), is_causal=True, enable_gqa=True)


@thorough
@pytest.mark.parametrize(
    "shapes", [((20, 64), (45, 64)), ((2, 4, 20, 64), (2, 1, 45, 64))], ids=["matrices", "one head"]
)
def test_sdpa_broadcasts_without_gqa(device, shapes):
    check_sdpa(*(normal(*shapes[i], device=device) for i in (0, 1, 1)))


@thorough
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
@pytest.mark.parametrize("shape", [(20, 45), (2, 1, 1, 45), (HEADS, 20, 1), (2, HEADS, 20, 45)], ids=str)
def test_sdpa_masks(device, shape, dtype):
    mask = torch.rand(shape).to(device) > 0.3
    if dtype != torch.bool:
        mask = normal(*shape, device=device).masked_fill(~mask, -math.inf)
    inputs = heads_first(*qkv(device))
    out = check_sdpa(*inputs, mask, enable_gqa=True)
    assert torch.equal(compiled(scaled_dot_product_attention, device)(*inputs, mask, enable_gqa=True), out)


@thorough
def test_sdpa_mask_of_the_lowest_float(device):
    """Transformers hides keys this way. Rows with none visible must stay finite."""
    q, k, v = heads_first(*qkv(device))
    visible = torch.ones(20, 45, device=device).tril(-3) > 0
    lowest = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, torch.finfo(q.dtype).min)
    check_sdpa(q, k, v, lowest, enable_gqa=True)


@quick
def test_sdpa_follows_autocast(device):
    inputs = heads_first(*qkv(device))
    with torch.autocast(device, torch.bfloat16):
        out = scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=True, enable_gqa=True)
    assert torch.equal(out, scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": -0.5}, "dropout_p is -0.5"),
        ({"enable_gqa": False}, "enable_gqa"),
        ({"attn_mask": bias.causal_lower_right(20, 45), "is_causal": True}, "drop one"),
        ({"attn_mask": torch.ones(20, 44)}, "attn_mask has shape"),
        ({"attn_mask": torch.ones(20, 45, dtype=torch.int64)}, "attn_mask is a torch.int64"),
        ({"attn_mask": bias.causal_lower_right(20, 44)}, "44 keys"),
        ({"key": normal(3, 2, 45, 64)}, "batch axes"),
        ({"key": normal(2, 3, 45, 64)}, "multiple"),
        ({"key": normal(64)}, "at least"),
        ({"value": None}, "value is a NoneType"),
    ],
)
def test_sdpa_refusals(change, message):
    arguments = dict(zip(("query", "key", "value"), heads_first(*qkv())), enable_gqa=True)
    with pytest.raises(attnc.Error, match=message):
        scaled_dot_product_attention(**arguments | change)


def test_flex_signature():
    def outline(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert outline(flex_attention) == outline(flex.flex_attention)


@quick
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_takes_unmodified_functions(device):
    q, k, v = heads_first(*qkv(device))
    prefixes, slopes = integers([4, 30], device), torch.rand(HEADS).to(device) / 4

    def score_mod(score, b, h, q_idx, kv_idx):
        return 3 * torch.tanh(score / 3) + slopes[h] * (kv_idx - q_idx).abs()

    mask_mod = flex.or_masks(lambda b, h, i, j: j < prefixes[b], lambda b, h, i, j: i >= j)
    block_mask = flex.create_block_mask(mask_mod, 2, None, 20, 45, device, BLOCK_SIZE=16)
    options = {"block_mask": block_mask, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}

    b, h, i, j = torch.meshgrid(*(torch.arange(n, device=device) for n in (2, HEADS, 20, 45)), indexing="ij")
    visible = (j < prefixes[b]) | (i >= j)
    baseline = plain(q, k, v, visible, change=lambda s: score_mod(s, b, h, i, j))
    exact = flex.flex_attention(q.float(), k.float(), v.float(), score_mod, block_mask, enable_gqa=True)
    scores = score_mod(q.double() @ k.double().repeat_interleave(2, 1).mT / 8, b, h, i, j)
    for function in (flex_attention, compiled(flex_attention, device)):
        out, aux = function(q, k, v, score_mod, **options)
        assert out.is_contiguous() and aux.max_scores is None
        assert_as_accurate(out, exact, baseline, 3)
        assert (aux.lse - scores.masked_fill(~visible, -math.inf).logsumexp(-1)).abs().max() < 1e-2


@thorough
@pytest.mark.parametrize("is_causal", [False, True])
def test_flex_follows_lists_of_blocks(device, is_causal):
    """Rows have a hole, nothing, junk past their count, and a full block before a partial one."""
    q, k, v = heads_first(*qkv(device, queries=512, keys=600))
    block_mask = flex.BlockMask.from_kv_blocks(
        integers([[[2, 0, 1, 1]]], device),
        integers([[[[4, 0, 1, 2, 3], [0, 1, 2, 3, 4], [1, 0, 2, 3, 4], [3, 0, 1, 2, 4]]]], device),
        integers([[[0, 0, 0, 2]]], device),
        integers([[[[0, 2, 1, 3, 4]] * 4]], device),
        mask_mod=attnc.masks.causal() if is_causal else None,
        seq_lengths=(512, 600),
    )
    blocks = torch.tensor([[1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, 0, 1, 1, 0]])
    visible = blocks.kron(torch.ones(128, 128))[:, :600].tril(0 if is_causal else 600) > 0
    out, lse = flex_attention(q, k[:1], v[:1], block_mask=block_mask, enable_gqa=True, return_lse=True)
    exact = plain(q.double(), k[:1].double(), v[:1].double(), visible)
    assert_as_accurate(out, exact, plain(q, k[:1], v[:1], visible))
    assert (lse[:, :, 128:256] == -math.inf).all()


def check_blocks(device, kinds, size, inputs, mask_mod):
    """`kinds` is `[batch, heads, rows, columns]`: 1 for partial blocks, and 2 for full ones."""
    q, k, v = inputs
    kinds, lists = torch.tensor(kinds, device=device), []
    for listed in (kinds == 1, kinds == 2):
        lists += [listed.sum(-1).int(), listed.int().argsort(dim=-1, descending=True, stable=True).int()]
    block_mask = flex.BlockMask.from_kv_blocks(*lists, size, mask_mod, (q.shape[2], k.shape[2]))
    b, h, i, j = torch.meshgrid(
        *(torch.arange(n).to(device) for n in (*q.shape[:3], k.shape[2])), indexing="ij"
    )
    kind = kinds[b % kinds.shape[0], h % kinds.shape[1], i // size, j // size]
    visible = (kind == 2) | ((kind == 1) & mask_mod(b, h, i, j))
    exact, baseline = plain(q.double(), k.double(), v.double(), visible), plain(q, k, v, visible)
    is_read = (kind != 0).any(2).unflatten(1, (k.shape[1], -1)).any(2)[..., None]
    k, v = (x.masked_fill(~is_read, math.nan) for x in (k, v))  # PyTorch's kernels never read these
    assert_as_accurate(flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True), exact, baseline)


def within_block(b, h, q_idx, kv_idx):
    return kv_idx % 128 <= q_idx % 128


@quick
def test_flex_masks_only_partial_blocks_and_reads_only_listed_ones(device):
    inputs = heads_first(*qkv(device, batch=1, queries=256, keys=384))
    check_blocks(device, [[[[1, 0, 0], [2, 0, 1]]]], 128, inputs, within_block)


@thorough
@pytest.mark.parametrize(
    ("size", "depth", "heads", "queries"),
    [
        (128, 64, 1, 1),
        (128, 128, 1, 400),
        (128, 256, 1, 130),
        (32, 64, 1, 100),
        (128, 64, 2, 200),
        (64, 64, 4, 70),
    ],
)
def test_flex_random_lists(device, size, depth, heads, queries):
    kinds = torch.randint(3, (2, heads, -(-queries // size), 5))
    kinds[..., 0], kinds[..., 1], kinds[1, ..., 2], kinds[..., 3] = 2, 0, 0, 1
    inputs = heads_first(*qkv(device, queries=queries, keys=5 * size - 9, depth=depth))
    check_blocks(device, kinds.tolist(), size, inputs, within_block)


@thorough
@pytest.mark.parametrize(
    "dtypes",
    [("float8_e4m3fn",) * 2, ("float8_e5m2",) * 2, ("float16", "float8_e5m2"), ("bfloat16", "float8_e4m3fn")],
    ids="-".join,
)
def test_flex_output_has_the_querys_type_and_layout(device, dtypes):
    q, k, v = (x.permute(1, 0, 2, 3).contiguous().permute(1, 2, 0, 3) for x in qkv(device))
    q, k, v = (x.to(getattr(torch, name)) for x, name in zip((q, k, v), (*dtypes, dtypes[1])))
    out = flex_attention(q, k, v, scale=np.float32(0.125), enable_gqa=torch.tensor(True))
    assert (out.dtype, out.stride()) == (q.dtype, q.stride())
    baseline = plain(q.bfloat16(), k.bfloat16(), v.bfloat16())
    exact = plain(q.double(), k.double(), v.double())
    allowed = 2 * (baseline - exact).abs().max() + torch.finfo(q.dtype).eps * exact.abs()
    assert ((out.double() - exact).abs() <= allowed).all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_and_sdpa_replay_in_a_cuda_graph():
    q, k, v = heads_first(*qkv("cuda"))
    block_mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, 20, 45, "cuda")

    def step():
        by_flex = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
        return by_flex, scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = step()
    q.normal_()
    graph.replay()
    for out in outs:
        check_sdpa(q, k, v, function=lambda *args, out=out, **options: out, is_causal=True, enable_gqa=True)


def test_flex_refusals():
    q, k, v = heads_first(*qkv())
    block_mask = flex.create_block_mask(flex.noop_mask, None, None, 20, 45, "cpu", BLOCK_SIZE=16)
    for change, message in [
        ({"return_aux": flex.AuxRequest(max_scores=True)}, "max_scores"),
        ({"return_aux": flex.AuxRequest(lse=True), "return_lse": True}, "both given"),
        ({"enable_gqa": False}, "enable_gqa"),
        ({"block_mask": flex.noop_mask}, "create_block_mask"),
        ({"block_mask": block_mask, "query": q[:, :, :5]}, r"make it for \[2, 4, 5, 45\]"),
        ({"query": q[0]}, "query has 3 axes"),
    ]:
        with pytest.raises(attnc.Error, match=message):
            flex_attention(**{"query": q, "key": k, "value": v, "enable_gqa": True} | change)
