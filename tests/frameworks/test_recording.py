"""A function that went through an operator's arguments must be the same mathematics. No kernel runs here."""

import math
from functools import partial, reduce
from operator import or_

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import attnc
import attnc.torch
from attnc import lang, masks, scores
from attnc._spec import trace_spec
from attnc.compiler.graph import in_order
from attnc.compiler.lang.sources import tables_given
from attnc.torch import _recording
from attnc.torch._packing import pack, unpack
from attnc.torch._recording import record
from attnc.torch._steps import replay

IDS = torch.arange(40).reshape(2, 20) // 7
SLOPES = torch.linspace(0.1, 1, 4)
BIAS = torch.ones(2, 1, 20, 20, dtype=torch.bfloat16)
LIMIT, ONE = torch.tensor(5), torch.tensor([2.0])
FEW, SOME = attnc.table(torch.tensor([1, 3])), torch.tensor([2, 5, 7])
NAMED = attnc.table(name="ids", dtype="i64", ndim=2)


class Window(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 9
        self.register_buffer("starts", torch.tensor([1, 2]))

    def keep(self, b, h, q_idx, kv_idx):
        return (q_idx - kv_idx < self.width) & (kv_idx >= self.starts[b])


def strided(step, b, h, q_idx, kv_idx):
    distance = q_idx + 1
    distance -= kv_idx
    whole, rest = distance // step, q_idx % step
    return ~(rest != 0) | (whole << 1 >> 2 == 1) ^ (kv_idx.long() < 2**40)


def augmented(s, b, h, q_idx, kv_idx):
    count, keep = h + 1, q_idx > kv_idx
    count //= 2
    count %= 3
    count <<= 1
    keep &= b > 0
    keep |= b > 1
    s *= count
    s /= 2
    s **= 2
    s += keep
    return s


MASKS = {
    "causal": masks.causal(),
    "combined": masks.any_of(masks.all_of(masks.sliding_window(3, 2), masks.chunked(8)), masks.prefix_lm(3)),
    "document": masks.document(IDS),
    "tree": masks.tree(IDS),
    "captured": lambda b, h, q, kv: (IDS[b, q] == IDS[b][kv]) & (kv > LIMIT) & (IDS[0, q] > 0),
    "named": lambda b, h, q, kv: NAMED[b, q] == NAMED[b, kv],
    "method": Window().keep,
    "partial": partial(strided, 3),
    "flex": or_masks(and_masks(noop_mask, masks.causal()), lambda b, h, q, kv: torch.logical_not(q > kv)),
    "rows": lambda b, h, q, kv: (
        (IDS[b, 2:5] == kv.unsqueeze(-1)).any(dim=-1) & torch.all(NAMED[b] < q[..., None])
    ),
    "members": lambda b, h, q, kv: torch.isin(kv, SOME) | (h == FEW).any(-1),
    "constant": lambda b, h, q, kv: False,
}
SCORES = {
    "softcap": scores.softcap(30),
    "alibi": scores.alibi(SLOPES),
    "bias": scores.bias(BIAS),
    "relative": scores.relative(BIAS[0, 0]),
    "torch": lambda s, b, h, q, kv: torch.where(q >= kv, 1.5 * torch.tanh(s / 2), -math.inf) * ONE,
    "methods": lambda s, b, h, q, kv: s.clamp(min=-1).masked_fill(q < kv, 0) + (q - kv).abs().to(s.dtype),
    "types": lambda s, b, h, q, kv: s.where(q > 1, BIAS[b, 0, q, kv].to((s + 1).dtype)) + h.to(torch.int64),
    "functional": lambda s, b, h, q, kv: torch.nn.functional.gelu(s, approximate="tanh") - 2 ** -(h + 1.0),
    "reflected": lambda s, b, h, q, kv: (
        1 - 2 / s + 7 // (h + 1) + 7 % (h + 1) + (1 << h) + (True & (q > 0)) * -s
    ),
    "augmented": augmented,
    "unary": lambda s, b, h, q, kv: abs(+s) ** 2 - 0.5 * (q / 2).floor(),
    "scalars": lambda s, b, h, q, kv: torch.where(q > kv, s, torch.finfo(s.dtype).min) + q.new_zeros(()),
    "made inside": lambda s, *at: scores.bias(BIAS)(scores.relative(NAMED)(s, *at), *at),
    "dot": lambda s, b, h, q, kv: (
        torch.dot(BIAS[b, 0, q], BIAS[b, 0, kv]) + s.to(lang.exp(IDS[b]).sum(-1).dtype)
    ),
    "lang": lambda s, b, h, q, kv: lang.where(kv < lang.kv_len() - 1, lang.clamp(s, max=2), lang.exp2(s)),
}


def mathematics(role, function, tables, addresses=True):
    """Each lookup is described by its array's address, and not by the name that it happened to get."""
    with tables_given(tables):
        trace = trace_spec(attnc.Attention(**{role: function}))
    described = {}
    for node in in_order(*trace.outputs):
        attrs = dict(node.attrs)
        if source := trace.sources.get(attrs.get("array")):
            array = tables[source.name] if source.array is None else source.array
            attrs["array"] = (
                addresses and array.data_ptr(),
                source.size_of_axis,
                source.broadcasts and node.args != (),
            )
        # A one-element tensor is indexed by zeros in one form, and has no axes in the other.
        args = [] if source and array.numel() == 1 else [described[arg] for arg in node.args]
        if node.op in ("add", "mul", "and", "or", "xor", "eq", "ne"):
            args.sort()
        described[node] = hash((node.op, *args, node.dtype, repr(attrs)))
    return described[trace.outputs[0]]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_replay_is_the_same_mathematics(name, dynamo):
    role, function = ("mask", MASKS[name]) if name in MASKS else ("score", SCORES[name])

    def recorded(x):
        return x + 1, record(role, function, {"ids": IDS})

    torch.compiler.reset()
    run = torch.compile(recorded, fullgraph=True, backend="eager") if dynamo else recorded
    replayed = mathematics(role, *replay(role, run(torch.ones(1))[1]))
    assert replayed == mathematics(role, function, {"ids": IDS})


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_strict_export_records_the_same_operations(name):
    role, function = ("mask", MASKS[name]) if name in MASKS else ("score", SCORES[name])

    class Layer(torch.nn.Module):
        def forward(self, x):
            return attnc.torch.attention(x, x, x, tables={"ids": IDS}, **{role: function})

    program = torch.export.export(Layer(), (torch.ones(2, 20, 4, 64),), strict=True)
    (call,) = program.graph.find_nodes(op="call_function", target=torch.ops.attnc.attention.default)
    text, tensors, integers, floats = call.args[3:]
    recording = unpack(text, [node.meta["val"] for node in tensors], integers, floats)["recordings"][role]
    assert mathematics(role, *replay(role, recording), False) == mathematics(
        role, function, {"ids": IDS}, False
    )


def test_different_functions_are_told_apart():
    assert len({mathematics("mask", mask, {"ids": IDS + 1}) for mask in MASKS.values()}) == len(MASKS)


def test_options_of_format_1_still_open():
    text = (
        "(1, {'scale': ('float', 0), 'kv_lens': ('tensor', 0), 'cache': 'bf16', 'q_offset': [('integer', "
        "0), ('integer', 1)], 'return_lse': True, 'sinks': None})"
    )
    options = {
        "scale": 0.5,
        "kv_lens": IDS,
        "cache": "bf16",
        "q_offset": (3, 4),
        "return_lse": True,
        "sinks": None,
    }
    assert unpack(text, [IDS], [3, 4], [0.5]) == options


def test_recordings_of_format_1_still_open():
    text = (
        "(1, [['score', [], {}], ['head', [], {}], ['__getitem__', [('tensor', 0), [{'step': '1'}]], {}], "
        "['query', [], {}], ['key', [], {}], ['sub', [{'step': '3'}, {'step': '4'}], {}], ['abs', [{'step':"
        " '5'}], {}], ['to', [{'step': '6'}, 'f32'], {}], ['mul', [{'step': '2'}, {'step': '7'}], {}], "
        "['sub', [{'step': '0'}, {'step': '8'}], {}], ['result', [{'step': '9'}], {}]])"
    )
    replayed = mathematics("score", *replay("score", (text, [SLOPES], [], [])))
    assert replayed == mathematics("score", scores.alibi(SLOPES), {})


@pytest.mark.parametrize("text", ["(2, None)", "", "__import__('os')"])
def test_other_formats_are_refused(text):
    with pytest.raises(attnc.Error, match="format 1"):
        unpack(text, [], [], [])


def test_what_cannot_be_an_argument_is_refused():
    with pytest.raises(attnc.Error, match="cannot take a set"):
        pack({"kv_lens": {1}})
    with pytest.raises(attnc.Error, match="reads table 'ids'"):
        record("mask", MASKS["named"])


def test_a_change_in_place_is_not_lost_under_dynamo():
    def changing(s, b, h, q_idx, kv_idx):
        s.add_(1)
        return s

    torch.compiler.reset()
    with pytest.raises(Exception, match="changed in place"):
        torch.compile(lambda: record("score", changing), fullgraph=True, backend="eager")()


def interrupted(b, h, q_idx, kv_idx):
    earlier = kv_idx <= q_idx
    torch._dynamo.graph_break()
    return earlier & (kv_idx < lang.kv_len())


@pytest.mark.parametrize("function", [interrupted, lambda b, h, q, kv: np.less_equal(kv, q)])
def test_what_dynamo_cannot_follow_goes_to_the_tracer(function):
    torch.compiler.reset()
    _, recording = torch.compile(lambda x: (x + 1, record("mask", function)), backend="eager")(torch.ones(1))
    assert mathematics("mask", *replay("mask", recording)) == mathematics("mask", function, {})


def test_abs_still_works_in_other_compiled_code():
    def plain(x, n):
        return abs(x) * abs(n) + abs(-2.5) + abs(1 - x.shape[0]) + sum(map(abs, (-1, 2)))

    x = torch.tensor([-1.0, 2.0, -3.0])
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(plain, fullgraph=True, dynamic=True, backend="eager")(x, -3), plain(x, -3)
    )


@pytest.mark.parametrize(
    "mask",
    [
        lambda b, h, q, kv: (q == kv) | (h in {0}),
        pytest.param(lambda b, h, q, kv: kv < {0: 5}.get(h + 1, 9), marks=pytest.mark.slow),
        pytest.param(lambda b, h, q, kv: (q == kv) | ((b, h) in {(0, 0)}), marks=pytest.mark.slow),
    ],
)
def test_a_look_up_by_hash_is_refused_under_dynamo(mask):
    torch.compiler.reset()
    with pytest.raises(attnc.Error, match=r"test_recording.py:\d+: error: a traced value has no hash"):
        torch.compile(lambda x: (x + 1, record("mask", mask)), backend="eager")(torch.ones(1))


def test_a_deep_function_is_recorded():
    def mask(b, h, q, kv):
        return reduce(or_, (q - kv == n for n in range(600)))

    assert mathematics("mask", *replay("mask", record("mask", mask))) == mathematics("mask", mask, {})


def test_a_function_is_recorded_again_only_when_it_has_changed(monkeypatch):
    def tilted(slopes, gain):
        return lambda s, b, h, q, kv: s * gain + slopes[h] + NAMED[b, q]

    traces, trace = [], _recording._new_recording
    monkeypatch.setattr(_recording, "_new_recording", lambda *given: traces.append(1) or trace(*given))
    monkeypatch.setattr(_recording, "_recordings", {})
    for gain, count in [(2.0, 1), (2.0, 1), (3.0, 2)]:
        function, tables = tilted(torch.rand(4), gain), {"ids": IDS.clone()}
        replayed = mathematics("score", *replay("score", record("score", function, tables)))
        assert replayed == mathematics("score", function, tables) and len(traces) == count


def test_what_a_function_computes_from_a_tensor_is_never_stale():
    slopes = torch.ones(4)
    for value in (1.0, 5.0):
        slopes.fill_(value)
        _, (doubled,), _, _ = record("score", lambda s, b, h, q, kv: s + (slopes * 2)[h])
        assert (doubled == 2 * value).all()
