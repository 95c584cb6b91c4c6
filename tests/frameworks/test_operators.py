"""The operators, in graphs of every kind."""

import io

import pytest

torch = pytest.importorskip("torch")

import attnc
import attnc.torch
from attnc._targets import target_for
from attnc.commands.verify.reference import reference
from attnc.runtime.frameworks import describe
from attnc.torch._packing import pack

from ..support.backends import assert_right
from .common import DEPTH, HEADS, KV_HEADS, compiled, integers, normal, qkv, quick, thorough

CAUSAL = attnc.masks.causal()


def latent(device):
    q, cache = normal(2, 2, 16, 576, device=device), normal(4, 64, 576, device=device)
    return q, cache, integers([[3, 1], [0, 2]], device), integers([70, 9], device)


def layer(q, k, v, ids, slopes, lengths):
    """Its functions are made inside the graph, and capture tensors that the graph computes."""
    ids, slopes = ids // 2, slopes * 0.5

    def same_document(b, h, q_idx, kv_idx):
        return (ids[b, q_idx] == ids[b, kv_idx]) & (kv_idx <= q_idx)

    def tilted(s, b, h, q_idx, kv_idx):
        return s - slopes[h] * abs(q_idx - kv_idx)

    out, lse = attnc.torch.attention(
        q, k, v, mask=same_document, score=tilted, kv_lens=lengths, return_lse=True
    )
    return out, lse


def layer_inputs(device, keys=45, length=16):
    ids = (torch.arange(keys, device=device) * 2 // length).repeat(2, 1)
    return *qkv(device, keys=keys), ids, torch.rand(HEADS).to(device), integers([keys, keys - 14], device)


def assert_layer_is_right(result, q, k, v, ids, slopes, lengths):
    expected = reference(
        q, k, v,
        mask=lambda b, h, q_idx, kv_idx: (ids[b, q_idx] // 2 == ids[b, kv_idx] // 2) & (kv_idx <= q_idx),
        score=lambda s, b, h, q_idx, kv_idx: s - slopes[h] * 0.5 * abs(q_idx - kv_idx),
        kv_lens=lengths,
    )  # fmt: skip
    assert_right(expected, *result)


@quick
def test_functions_in_a_full_graph(device):
    run = compiled(layer, device, dynamic=True)
    inputs = layer_inputs(device)
    assert_layer_is_right(run(*inputs), *inputs)
    inputs = layer_inputs(device, keys=77, length=10)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_layer_is_right(run(*inputs), *inputs)


@pytest.mark.slow
def test_inductor_on_the_host():
    inputs = layer_inputs("cpu")
    assert_layer_is_right(torch.compile(layer, fullgraph=True)(*inputs), *inputs)


@thorough
def test_captured_numbers_are_never_stale(device):
    def windowed(q, k, v, width, scale):
        return attnc.torch.attention(q, k, v, mask=lambda b, h, i, j: abs(i - j) < width, scale=scale)

    q, k, v = qkv(device)
    run = compiled(windowed, device)
    for width, scale in [(3, 0.1), (9, 0.2), (3, 0.3)]:
        expected = reference(q, k, v, mask=lambda b, h, i, j, width=width: abs(i - j) < width, scale=scale)
        assert_right(expected, run(q, k, v, width, scale))


@thorough
def test_ragged_pages_of_fp8_in_a_full_graph(device):
    q, (k, v) = (
        normal(9, HEADS, 64, device=device),
        normal(2, 6, 16, 2, 64, device=device).to(torch.float8_e4m3fn),
    )
    options = {
        "cu_seqlens_q": integers([0, 2, 9], device),
        "page_table": integers([[5, 0, 3], [1, 2, 4]], device),
        "cache_lens": integers([40, 11], device),
        "sinks": normal(HEADS, device=device),
        "k_scale": 0.5,
        "v_scale": torch.tensor([0.25, 2.0], device=device),
        "out_dtype": torch.float32,
        "return_lse": True,
    }

    def run(q, k, v):
        return attnc.torch.attention(q, k, v, mask=attnc.masks.sliding_window(20), **options)

    plain = attnc.attention(q, k, v, mask=attnc.masks.sliding_window(20), **options)
    torch.testing.assert_close(compiled(run, device)(q, k, v), plain, rtol=0, atol=0)


@thorough
def test_mla_decode_in_a_full_graph(device):
    def decode(function, *inputs):
        return function(*inputs, scale=0.07, mask=CAUSAL, score=attnc.scores.softcap(2), return_lse=True)

    inputs = latent(device)
    result = compiled(decode, device)(attnc.torch.mla_decode, *inputs)
    torch.testing.assert_close(result, decode(attnc.mla_decode, *inputs), rtol=0, atol=0)


def plain_call(name, device):
    """Return a call that is no operator, as a function of one tensor, and that tensor."""
    q, k, v = qkv(device)
    if name == "attention":
        return lambda q: attnc.attention(q, k, v, mask=lambda b, h, i, j: j <= i), q
    if name == "merge":
        lses = normal(2, 2, HEADS, 20, device=device, dtype=torch.float32)
        return lambda outs: attnc.merge(outs, lses)[0], torch.stack([q, -q])
    if name == "kernel":
        spec = attnc.Attention(q_heads=HEADS, kv_heads=KV_HEADS, head_dim=DEPTH, mask=CAUSAL)
        kernel = attnc.compile(spec, target_for(describe("q", q).device, None).name)
        return lambda q: kernel(q, k, v), q
    q, *paged = latent(device)
    if name == "mla_decode":
        return lambda q: attnc.mla_decode(q, *paged, scale=0.07), q
    spec = attnc.MLADecode(heads=16, max_q_len=2)
    mla_kernel = attnc.compile(spec, target_for(describe("q", q).device, None).name)
    return lambda q: mla_kernel(q, *paged, scale=0.07), q


@quick
@pytest.mark.parametrize("name", ["attention", "merge", "kernel", "mla_decode", "mla_kernel"])
def test_a_plain_call_is_a_graph_break(device, name):
    call, tensor = plain_call(name, device)

    def around(tensor):
        return -call(tensor * 2)

    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"use attnc\.torch"):
        torch.compile(around, fullgraph=True, backend="eager")(tensor)
    torch.compiler.reset()
    assert torch.equal(torch.compile(around, backend="aot_eager")(tensor), around(tensor))


@thorough
def test_operators_pass_opcheck(device):
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    for options in ({}, {"return_lse": True, "heads_outside": True}):
        torch.library.opcheck(torch.ops.attnc.attention, (*qkv(device), *pack(options)), test_utils=checks)
    q, cache, page_table, kv_lens = latent(device)
    options = pack({"page_table": page_table, "kv_lens": kv_lens, "scale": 0.1, "return_lse": True})
    torch.library.opcheck(torch.ops.attnc.mla_decode, (q, cache, *options), test_utils=checks)


@thorough
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_after_it_is_stored(device, strict):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return layer(*inputs)

    stored = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), layer_inputs(device), strict=strict), stored)
    stored.seek(0)
    inputs = layer_inputs(device, length=7)
    assert_layer_is_right(torch.export.load(stored).module()(*inputs), *inputs)


@pytest.mark.gpu
def test_cuda_graph_follows_its_inputs():
    inputs, cache_inputs = layer_inputs("cuda"), latent("cuda")

    def step():
        return layer(*inputs), attnc.torch.mla_decode(*cache_inputs, scale=0.07, mask=CAUSAL)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, decoded = step()
    for old, new in zip(inputs, layer_inputs("cuda", length=7)):
        old.copy_(new)
    inputs[-1].sub_(5)
    cache_inputs[-1].add_(30)
    graph.replay()
    assert_layer_is_right(result, *inputs)
    assert torch.equal(decoded, attnc.mla_decode(*cache_inputs, scale=0.07, mask=CAUSAL))


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    skipped = counters["inductor"]["cudagraph_skips"]
    run = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for length in (16, 7, 9, 30):  # it warms up, records, and then replays
        inputs = layer_inputs("cuda", length=length)
        assert_layer_is_right([x.clone() for x in run(*inputs)], *inputs)
    assert counters["inductor"]["cudagraph_skips"] == skipped


def test_other_ways_to_ask_for_gradients_are_errors():
    q, k, v = qkv()
    with pytest.raises(attnc.Error, match="call attnc.torch"):
        attnc.attention(q.clone().requires_grad_(), k, v)

    def total(q):
        return attnc.torch.attention(q, k, v).sum()

    def tangent(q):
        return torch.func.jvp(total, (q,), (q,))[1]

    def dual(q):
        with torch.autograd.forward_ad.dual_level():
            return total(torch.autograd.forward_ad.make_dual(q, q))

    for function in (torch.func.grad(total), tangent, dual):
        with pytest.raises(attnc.Error, match="use torch.autograd.grad"):
            function(q)
    torch.compiler.reset()
    with pytest.raises(Exception, match="use torch.autograd.grad"):
        compiled(tangent, "cpu")(q)


@quick
@pytest.mark.parametrize("is_compiled", [False, True])
def test_out_is_written_in_place(device, is_compiled):
    def into(buffer, q, k, v):
        out, lse = attnc.torch.attention(
            q, k, v, mask=lambda b, h, i, j: j <= i, out=buffer[:, 3:], return_lse=True
        )
        return out * 2, lse

    q, k, v = qkv(device)
    buffer = torch.ones(2, 23, HEADS, DEPTH, dtype=q.dtype, device=device)
    doubled, lse = (compiled(into, device) if is_compiled else into)(buffer, q, k, v)
    assert_right(reference(q, k, v, mask=CAUSAL), buffer[:, 3:], lse)
    assert torch.equal(doubled, buffer[:, 3:] * 2) and (buffer[:, :3] == 1).all()


def test_no_operator_writes_two_tensors():
    """If they were views of one tensor, Inductor would copy the second, in PyTorch 2.11 wrongly."""
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("attnc::")]
    written = [[str(x.type) for x in each.arguments if x.is_write] for each in schemas if each.is_mutable]
    assert written == [["Tensor"]] * 2


def test_no_gradient_flows_through_out():
    q, k, v = qkv()
    with pytest.raises(attnc.Error, match="drop out, or use torch.no_grad"):
        attnc.torch.attention(q, k.requires_grad_(), v, out=torch.empty_like(q))


def test_meta_tensors_get_shapes():
    out, lse = attnc.torch.attention(*qkv("meta"), mask=CAUSAL, out_dtype="f32", return_lse=True)
    assert (out.shape, out.dtype, lse.shape) == ((2, 20, HEADS, 64), torch.float32, (2, HEADS, 20))


def test_a_stray_meta_tensor_is_refused():
    starts = torch.zeros(2, device="meta")
    with pytest.raises(attnc.Error, match="on meta"):
        attnc.torch.attention(*qkv(), mask=lambda b, h, q_idx, kv_idx: kv_idx >= starts[b])


@pytest.mark.parametrize("name", ["workspace", "stream", "return_partials"])
def test_side_effects_are_refused(name):
    with pytest.raises(attnc.Error, match=f"takes no {name}"):
        attnc.torch.attention(*qkv(), **{name: 1})


@pytest.mark.parametrize("is_compiled", [False, True])
def test_bad_shapes_are_attnc_errors(is_compiled):
    q, k, v = qkv()
    torch.compiler.reset()
    run = compiled(attnc.torch.attention, "cpu") if is_compiled else attnc.torch.attention
    with pytest.raises(attnc.Error, match="multiple of kv_heads"):
        run(q[:, :, :3], k, v)
    with pytest.raises(attnc.Error, match="give .batch, tokens"):
        run(q[0, 0], k, v, return_lse=True)
