"""Autograd through the operators and the drop-ins. `tests/training` checks the kernels themselves."""

import io
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import attnc
import attnc.torch
from attnc.commands.verify.arrays import TorchArrays
from attnc.commands.verify.gradient_accuracy import judge_gradients
from attnc.commands.verify.gradients import expected_gradients, learned_tables, random_gradients
from attnc.commands.verify.scenario import Scenario, placed
from attnc.commands.verify.variants import additive
from attnc.torch import _gradients
from attnc.torch._packing import pack

from .common import HEADS, assert_as_accurate, compiled, integers, normal, qkv, quick, thorough

CAUSAL = Scenario([40, 40], [40, 40], mask="causal")
LEARNING = replace(CAUSAL, score="alibi", sinks=True)


class Problem:
    """A scenario's arguments as tensors. `leaves` are those that can have gradients, by name."""

    def __init__(self, scenario, device, **changes):
        self.arguments, self.arrays = scenario.arguments() | changes, TorchArrays(device)
        learned = {name: self.arguments[name] for name in ("q", "k", "v", "sinks") if name in self.arguments}
        learned |= learned_tables(self.arguments)
        self.leaves = {
            name: self.arrays.put(array).clone().requires_grad_() for name, array in learned.items()
        }
        known = {id(array): self.leaves[name] for name, array in learned.items()}
        self.options = placed(
            self.arguments, lambda x: known[id(x)] if id(x) in known else self.arrays.put(x)
        )
        self.qkv = [self.options.pop(name) for name in "qkv"]

    def gradients(self, results, wanted=None):
        """Return those that autograd gives, and the results' own."""
        results = results if isinstance(results, tuple) else (results,)
        drawn = random_gradients([self.arrays.get(x.detach()) for x in results], self.arguments["q"])
        inputs = {name: self.leaves[name] for name in wanted or self.leaves}
        found = torch.autograd.grad(results, list(inputs.values()), list(map(self.arrays.put, drawn)))
        return dict(zip(inputs, found)), drawn

    def check(self, results, has_lse=False, wanted=None):
        __tracebackhide__ = True
        found, drawn = self.gradients(results, wanted)
        d_lse = drawn.pop() if has_lse else None
        verdict = judge_gradients(expected_gradients(self.arguments, drawn, d_lse), found, wanted)
        assert verdict.passed, str(verdict)


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v):
        return attnc.torch.attention(q, k, v, **self.options)


@quick
@pytest.mark.parametrize("is_compiled", [False, True])
def test_through_the_output_and_the_lse(device, is_compiled):
    problem = Problem(CAUSAL, device)
    layer = Layer(**problem.options, return_lse=True)
    problem.check((compiled(layer, device) if is_compiled else layer)(*problem.qkv), has_lse=True)


@thorough
@pytest.mark.parametrize("is_compiled", [False, True])
def test_sinks_and_captured_tensors(device, is_compiled):
    def layer(q, k, v, sinks, slopes):
        halves = slopes / 2  # read twice, and by the mask too

        def score(s, b, h, i, j):
            return s - (halves[h] + halves[h]) * abs(i - j)

        return attnc.torch.attention(
            q, k, v, mask=lambda b, h, i, j: j <= i + halves[h], score=score, sinks=sinks
        )

    problem = Problem(LEARNING, device)
    problem.check((compiled(layer, device, dynamic=True) if is_compiled else layer)(*problem.leaves.values()))


@thorough
def test_only_what_is_needed_is_computed(device, monkeypatch):
    asked, backward = [], _gradients.attention_backward
    monkeypatch.setattr(
        _gradients, "attention_backward", lambda *x, **y: asked.append(y["wanted"]) or backward(*x, **y)
    )
    problem, slopes = Problem(LEARNING, device), attnc.table(name="slopes", dtype="f32", ndim=1)
    for name in ("q", "k", "sinks"):
        problem.leaves[name].requires_grad_(False)
    named = {"score": attnc.scores.alibi(slopes), "tables": {"slopes": problem.leaves["slopes"]}}
    problem.check(attnc.torch.attention(*problem.qkv, **problem.options | named), wanted=["v", "slopes"])
    assert asked == [["v", "score's tensor 0"]]


@thorough
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("program", ["gated", "largest", "differential"])
def test_programs(device, program, is_compiled):
    problem = Problem(replace(CAUSAL, program=program), device)
    layer = Layer(**problem.options)
    problem.check((compiled(layer, device) if is_compiled else layer)(*problem.qkv))


@thorough
def test_a_number_on_the_host_and_a_detached_value(device):
    """The second term adds nothing, and all the gradient goes through it."""

    def score(s, b, h, q_idx, kv_idx):
        return (s / 2).detach() * gain.detach() + (s * gain - (s * gain).detach())

    def plain(q, k, v):
        scores = score(q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8, *[None] * 4)
        return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    def gradients(attend, dtype):
        q, k, v = (x.detach().to(dtype).requires_grad_() for x in Problem(CAUSAL, device).qkv)
        return torch.autograd.grad(attend(q, k, v).square().sum(), (q, gain))

    gain = torch.tensor(1.5, requires_grad=True)
    (d_q, d_gain), exact = gradients(Layer(score=score), torch.bfloat16), gradients(plain, torch.float64)
    assert_as_accurate(d_q, exact[0], gradients(plain, torch.bfloat16)[0], factor=3)
    torch.testing.assert_close(d_gain, exact[1], rtol=0.02, atol=0)


@quick
def test_a_program_of_the_first_release_trains(device):
    """It asks for no LSE, so the backward pass computes one."""
    problem = Problem(CAUSAL, device)
    steps = "[['key', [], {}], ['query', [], {}], ['le', [{'step': '0'}, {'step': '1'}], {}], "
    mask = f"(1, {steps}['result', [{{'step': '2'}}], {{}}]])", [], [], []
    problem.check(torch.ops.attnc.attention(*problem.qkv, *pack({"recordings": {"mask": mask}}))[0])


@thorough
def test_an_exported_program_trains(device):
    problem, stored = Problem(CAUSAL, device), io.BytesIO()
    exported = torch.export.export(Layer(**problem.options), tuple(x.detach() for x in problem.qkv))
    torch.export.save(exported, stored)
    stored.seek(0)
    problem.check(torch.export.load(stored).module()(*problem.qkv))


@thorough
def test_operators_pass_opcheck(device):
    problem = Problem(CAUSAL, device)
    mask = {"recordings": {"mask": attnc.torch._recording.record("mask", attnc.masks.causal())}}
    torch.library.opcheck(torch.ops.attnc.attention, (*problem.qkv, *pack({**mask, "return_lse": True})))


@thorough
def test_autocast(device):
    problem = Problem(CAUSAL, device)
    q, k, v = problem.qkv
    with torch.autocast(device, torch.bfloat16):
        out = attnc.torch.attention(q.float(), k.float(), v, **problem.options)
    assert out.dtype == torch.bfloat16
    problem.check(out)


@thorough
def test_a_broadcast_gradient_and_no_second_derivative(device):
    problem = Problem(CAUSAL, device)
    out = attnc.torch.attention(*problem.qkv, **problem.options)
    found = torch.autograd.grad(out.sum(), problem.qkv, create_graph=True)
    expected = expected_gradients(problem.arguments, [np.ones_like(problem.arguments["q"])])
    assert judge_gradients(expected, {name: x.detach() for name, x in zip("qkv", found)}).passed
    with pytest.raises(attnc.Error, match="no second derivatives"):
        found[0].sum().backward()


@thorough
def test_deterministic_gradients_repeat(device):
    problem = Problem(replace(LEARNING, q_lens=[200], kv_lens=[300]), device)
    first, second = (
        problem.gradients(attnc.torch.attention(*problem.qkv, **problem.options, deterministic=True))[0]
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def dropping(device, seed):
    """The seed that the next call will draw."""
    torch.manual_seed(seed)
    drawn = torch.randint(1 << 62, (2,), device=device).cpu().numpy()
    torch.manual_seed(seed)
    return {"dropout_p": 0.3, "dropout_seed": drawn}


@thorough
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_dropout_follows_the_seed(device, reentrant):
    problem = Problem(CAUSAL, device, **dropping(device, 5))
    layer = Layer(mask=attnc.masks.causal(), dropout_p=0.3)
    out = (
        layer(*problem.qkv) if reentrant is None else checkpoint(layer, *problem.qkv, use_reentrant=reentrant)
    )
    assert not torch.equal(layer(*problem.qkv), out)
    (d_out,) = random_gradients([problem.arguments["q"]], problem.arguments["q"])
    out.backward(problem.arrays.put(d_out))
    found = {name: leaf.grad for name, leaf in problem.leaves.items()}
    assert judge_gradients(expected_gradients(problem.arguments, [d_out]), found).passed


@thorough
def test_a_compiled_checkpoint_drops_the_same_weights_again(device):
    """The output is linear in v, so its sum equals v's product with v's gradient if they drop alike."""
    q, k, v = Problem(CAUSAL, device).qkv
    layer = Layer(mask=attnc.masks.causal(), dropout_p=0.5)
    run = compiled(lambda q, k, v: checkpoint(layer, q, k, v, use_reentrant=False).float(), device)
    out, other = run(q, k, v), run(q, k, v)
    out.backward(out.detach())
    assert not torch.equal(out, other)
    torch.testing.assert_close((v.grad.float() * v).sum(), out.square().sum(), rtol=0.01, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_trains_with_new_dropout_at_each_replay():
    q, k, v = Problem(CAUSAL, "cuda").qkv

    def step():
        out = attnc.torch.attention(q, k, v, mask=attnc.masks.causal(), dropout_p=0.5, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), out.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.manual_seed(3)
        expected = step(), step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step()
    torch.manual_seed(3)
    for each in expected:
        graph.replay()
        torch.testing.assert_close(results, each, rtol=0, atol=0)
    assert not torch.equal(expected[0][0], expected[1][0])


def test_paged_and_quantized_caches_are_refused_at_the_backward_pass():
    q, (k, v) = normal(1, 0, 2, 64).requires_grad_(), normal(2, 1, 16, 1, 64)
    paged = {"page_table": integers([[0]]), "kv_lens": integers([3])}
    for out, message in [
        (attnc.torch.attention(q, k, v, **paged), "a paged cache has no gradients"),
        (attnc.torch.attention(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)), "k is quantized"),
        (attnc.torch.mla_decode(q.repeat(1, 1, 1, 9), normal(1, 64, 576), **paged, scale=1.0), "paged cache"),
    ]:
        with pytest.raises(attnc.Error, match=message):
            out.sum().backward()


@thorough
@pytest.mark.parametrize("is_compiled", [False, True])
def test_merge(device, is_compiled):
    """The first queries see none of the second part's keys."""

    def in_parts(q, k, v, sinks):
        options = {"mask": attnc.masks.causal(), "q_offset": 0, "return_lse": True}
        first = attnc.torch.attention(q, k[:, :25], v[:, :25], **options)
        second = attnc.torch.attention(q, k[:, 25:], v[:, 25:], kv_offset=25, **options)
        return attnc.torch.merge([first[0], second[0]], [first[1], second[1]], sinks)

    problem = Problem(replace(CAUSAL, sinks=True), device)
    run = compiled(in_parts, device) if is_compiled else in_parts
    problem.check(run(*problem.leaves.values()), has_lse=True)


@quick
def test_merge_passes_nothing_to_parts_with_no_keys(device):
    outs, lses = normal(2, 3, 4, 64, device=device), normal(2, 4, 3, device=device, dtype=torch.float32)
    outs[0, :2], lses[0, :, :2], lses[1, :, 0] = torch.nan, -torch.inf, -torch.inf
    out, lse = attnc.torch.merge(outs.requires_grad_(), lses.requires_grad_())
    d_outs, d_lses = torch.autograd.grad(
        (out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse))
    )
    assert not d_outs[0, :2].any() and not d_outs[1, 0].any() and (d_outs[1, 1] == 1).all()
    torch.testing.assert_close(d_lses.sum(0), torch.tensor([0.0, 1, 1], device=device).expand(4, 3))


@quick
@pytest.mark.parametrize("name", ["kvpacked", "sdpa"])
def test_drop_ins(device, name):
    problem = Problem(CAUSAL, device)
    q, k, v = problem.qkv
    if name == "sdpa":
        heads_first = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        out = attnc.torch.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        problem.check(out.transpose(1, 2))
    else:
        problem.check(attnc.torch.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True))


@thorough
def test_flash_attention_shows_what_it_dropped(device):
    scenario = Scenario([30, 9], [35, 20], depth=59, mask="causal", ragged=True)
    problem = Problem(scenario, device, **dropping(device, 1))
    offsets = problem.options["cu_seqlens_q"], problem.options["cu_seqlens_k"]
    out, _, signed = attnc.torch.flash_attn_varlen_func(
        *problem.qkv, *offsets, 30, 35, 0.3, causal=True, return_attn_probs=True
    )
    problem.check(out)
    assert signed.shape == (2, 2, 128, 128) and signed.abs().max() == 1
    weights = signed[1, :, :9, :20].float()
    again = weights.relu() / weights.abs().sum(-1, keepdim=True) @ problem.qkv[2][35:, 0].float() / 0.7
    torch.testing.assert_close(again.transpose(0, 1), out[30:].float(), atol=0.03, rtol=0)


@thorough
def test_sdpa_trains_a_broadcast_mask_with_dropout(device):
    bias = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    problem = Problem(replace(CAUSAL, mask=None), device, score=additive(bias), **dropping(device, 2))
    q, k, v = (x.transpose(1, 2) for x in problem.qkv)
    out = attnc.torch.scaled_dot_product_attention(q, k, v, problem.leaves["bias"], 0.3, enable_gqa=True)
    problem.check(out.transpose(1, 2))


@thorough
def test_flex_attention_trains_a_captured_tensor_alone(device):
    def layer():
        return attnc.torch.flex_attention(q, k, v, lambda s, b, h, i, j: s * gains[h], enable_gqa=True)

    (q, k, v), gains = (x.transpose(1, 2) for x in qkv(device)), torch.ones(HEADS, device=device)
    assert not any(layer().requires_grad for _ in range(3))  # by now it takes the short path
    gains.requires_grad_()
    layer().float().square().sum().backward()
    assert gains.grad.all()


@thorough
@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention_trains_a_captured_tensor(device, is_compiled):
    def layer(q, k, v, slopes):
        out, lse = attnc.torch.flex_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            lambda s, b, h, i, j: s - slopes[h] * (i - j),
            blocks,
            enable_gqa=True,
            return_lse=True,
        )
        return out.transpose(1, 2), lse

    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 120, 200, device=device, BLOCK_SIZE=32)
    problem = Problem(Scenario([120], [200], mask="causal", score="alibi", q_offset=0), device)
    for name in "kv":  # no list names these
        problem.leaves[name].data[:, 128:] = torch.nan
    problem.check((compiled(layer, device) if is_compiled else layer)(*problem.leaves.values()), has_lse=True)
