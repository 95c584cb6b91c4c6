"""Programs through the operators. All but the last tests compare graphs, and run no kernel."""

import io
import math
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import attnc
import attnc.torch
from attnc import lang
from attnc._spec import trace_spec
from attnc.commands.verify.programs import PROGRAMS, ProgramTwins
from attnc.compiler.graph import in_order
from attnc.compiler.lang.sources import tables_given
from attnc.torch._operators import _recorded, replayed

from .common import DEPTH, HEADS, compiled, normal, qkv, quick, thorough

SLOPES, ANGLES = torch.linspace(0.1, 1, HEADS), torch.ones(45, 96)
NAMED = attnc.table(name="gates", dtype="f32", ndim=2)
OPTIONS = {
    "mask": attnc.masks.causal(),
    "score": attnc.scores.alibi(SLOPES),
    "sinks": torch.zeros(HEADS),
    "tables": {"gates": torch.ones(45, DEPTH)},
}


def in_torch(q, k, v, at):
    rows = ANGLES[at.query, :64]
    q = torch.cat([q[..., 32:], -q[..., :32]], dim=-1) * rows / math.sqrt(rows.depth)
    scores = at.score(q @ k.mT).masked_fill(~at.visible, -math.inf) - torch.log(k.shape[0])
    gate = NAMED[at.query]
    highest = scores.max(dim=-1, keepdim=True).values + at.sink
    return [scores.softmax(-1) @ v * gate * gate.shape[-1], highest, (scores * 2).logsumexp(-1), v.sum(0) + q]


def by_hand(q, k, v, at):
    scores = lang.where(at.visible, at.score(q[:, 8:40] @ k[:, 16:48].T), -lang.inf)
    terms = lang.exp(scores - scores.max(-1, keepdims=True))
    return terms @ v[:, 8:] / (terms.sum(-1, keepdims=True) + at.sink + at.kv_head + at.q_len)


def program_named(name):
    if name not in PROGRAMS:
        return globals()[name]
    arrays = ProgramTwins.drawn(name, HEADS, DEPTH, DEPTH, np.random.default_rng(0)).tables
    tables = SimpleNamespace(**{key: torch.from_numpy(array) for key, array in arrays.items()})
    return lambda q, k, v, at: PROGRAMS[name](q, k, v, at, tables)


def mathematics(options, kv_dtype):
    functions, tables = {role: options.get(role) for role in ("mask", "score", "program")}, options["tables"]
    spec = attnc.Attention(head_dim=DEPTH, kv_dtype=kv_dtype, sinks="sinks" in options, **functions)
    with tables_given(tables):
        trace = trace_spec(spec)
    described = {}
    for node in in_order(*trace.outputs, trace.mask):
        attrs, args = dict(node.attrs), [described[arg] for arg in node.args]
        if source := trace.sources.get(attrs.get("array")):
            attrs["array"] = (tables[source.name] if source.array is None else source.array).data_ptr()
        if node.op in ("add", "mul", "and", "or", "eq", "ne"):
            args.sort()
        described[node] = hash((node.op, *args, node.dtype, node.shape, repr(attrs)))
    # A cache's scales must stay outside the products, but may be multiplied in another order there.
    results = trace.outputs if kv_dtype == "bf16" else [node for node in described if node.op == "mix"]
    return [[described[node] for node in nodes] for nodes in (results, trace.softmaxes, [trace.mask])]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=pytest.mark.slow if dynamo and name != "in_torch" else ())
        for name in (*PROGRAMS, "in_torch", "by_hand")
        for dynamo in (False, True)
    ],
)
def test_replay_is_the_same_mathematics(name, dynamo):
    options = {**OPTIONS, "program": program_named(name)}
    if name == "linear":
        del options["sinks"]

    def recorded(q):
        return q + 1, _recorded((q, q, q), options)

    torch.compiler.reset()
    run = torch.compile(recorded, fullgraph=True, backend="eager") if dynamo else recorded
    again = replayed(run(torch.ones(1, 1, 1, DEPTH))[1])
    for kv_dtype in ("bf16", "e4m3"):
        assert mathematics(again, kv_dtype) == mathematics(options, kv_dtype)


def test_meta_tensors_get_each_outputs_shape():
    options = {"program": program_named("two values"), "out_dtype": "f16", "return_lse": True}
    results = attnc.torch.attention(*qkv("meta"), **options)
    assert [(x.shape, x.dtype) for x in results] == [
        ((2, 20, HEADS, 2 * DEPTH), torch.float16),
        ((2, 20, HEADS, 1), torch.float32),
        ((2, HEADS, 20), torch.float32),
    ]


def test_the_language_still_works_on_real_tensors_in_compiled_code():
    def plain(x):
        return lang.concat([lang.softmax(x, sink=0.5), x])

    torch.compiler.reset()
    x = torch.randn(3, 8)
    torch.testing.assert_close(torch.compile(plain, fullgraph=True, backend="eager")(x), plain(x))


def test_a_programs_error_names_its_line():
    with pytest.raises(attnc.Error, match=r"test_programs.py:\d+: error: cannot multiply"):
        attnc.torch.attention(*qkv(), program=lambda q, k, v, at: q @ k)


def gated(attention, q, k, v, gates):
    """The program is made inside the graph, and captures a tensor that the graph computes."""
    gates = gates * 2

    @lang.program
    def program(q, k, v, at):
        scores = lang.where(at.visible, (q @ k.T) * q.shape[-1] ** -0.5, -lang.inf)
        return lang.softmax(scores) @ v * lang.sigmoid(gates[at.head]), scores.max(-1, keepdims=True)

    return attention(q, k, v, program=program, mask=attnc.masks.causal(), return_lse=True)


class Gated(torch.nn.Module):
    def forward(self, *inputs):
        return gated(attnc.torch.attention, *inputs)


def assert_as_plain(run, device, keys=45):
    inputs = *qkv(device, keys=keys), normal(HEADS, DEPTH, device=device)
    torch.testing.assert_close(run(*inputs), gated(attnc.attention, *inputs), rtol=0, atol=0)


@quick
def test_a_program_in_a_full_graph(device):
    assert_as_plain(Gated(), device)
    run = compiled(Gated(), device, dynamic=True)
    assert_as_plain(run, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_plain(run, device, keys=77)


@thorough
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_after_it_is_stored(device, strict):
    stored, inputs = io.BytesIO(), (*qkv(device), normal(HEADS, DEPTH, device=device))
    torch.export.save(torch.export.export(Gated(), inputs, strict=strict), stored)
    stored.seek(0)
    assert_as_plain(torch.export.load(stored).module(), device)


@thorough
def test_several_outputs_go_into_views_of_one_tensor(device):
    def into(first, second, q, k, v):
        return attnc.torch.attention(q, k, v, program=program, out_dtype="f32", out=(first, second))

    program, arrays = program_named("two values"), qkv(device)
    expected = attnc.torch.attention(*arrays, program=program, out_dtype="f32")
    sizes = [each.numel() for each in expected]
    outs = [x.view_as(like) for x, like in zip(expected[0].new_zeros(sum(sizes)).split(sizes), expected)]
    compiled(into, device)(*outs, *arrays)
    assert all(map(torch.equal, outs, expected))
    with pytest.raises(Exception, match="out is"):
        compiled(into, device)(outs[0], outs[1][:1], *arrays)
