"""Derived backward passes against float64, for each way of making one."""

import numpy as np
import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.verify.programs import PROGRAMS
from attnc.commands.verify.scenario import Scenario
from attnc.commands.verify.variants import MASKS, SCORES
from attnc.compiler.targets import TARGETS

from ..support.backends import Simulator, assert_same_bits
from ..support.inputs import dense, fitted, sequences

slow = pytest.mark.slow
LONG = 2100  # keys, from which Hopper fuses its passes


def entries(target="sm_90a", wanted="qkv", **fields):
    spec = attnc.Attention(backward=True, **fields)
    return Entries(spec, trace_spec(spec), TARGETS[target], None).backward(frozenset(wanted))


def products(found, flags):
    return [sum("rounded" in x.attrs for x in stage.problem.nodes) for stage in found.chain(flags).stages]


def test_padded_sequences_with_grouped_heads(backend):
    backend.check_gradients(sequences([150, 70, 0], [200, 60, 5], mask="causal"))


@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_long_keys_in_a_ragged_batch(backend):
    """On Hopper, one pass makes all three gradients."""
    arguments = sequences([70], [LONG], depth=128, mask="causal", ragged=True)
    backend.check_gradients(arguments, through_lse=True)


@slow
@pytest.mark.parametrize("depth", [64, 72, 128])
@pytest.mark.parametrize("fields", [{}, {"kv_heads": 2, "dtype": "f16"}, {"score": "softcap", "sinks": True}])
def test_long_keys(backend, depth, fields):
    backend.check_gradients(sequences([130], [LONG], depth=depth, **fields))


@slow
def test_a_work_item_takes_a_whole_group(backend):
    """Under a window, with enough keys to fill the GPU."""
    shape = {"heads": 6, "kv_heads": 2, "mask": "user-per-head"}
    if isinstance(backend, Simulator):
        backend.check_gradients(dense(200, 1100, **shape))
    else:
        backend.check_gradients(dense(4, 40_000, **shape))


@slow
@pytest.mark.parametrize("mask", MASKS)
def test_every_mask(backend, mask):
    backend.check_gradients(fitted(Scenario([200, 61], [260, 61], mask=mask, ragged=True)))


@pytest.mark.sample(1)
@pytest.mark.either_target
@pytest.mark.parametrize("score", SCORES)
def test_every_score_function_and_its_tables(backend, score):
    backend.check_gradients(sequences([70, 9], [90, 30], mask="causal", score=score, sinks=True))


@pytest.mark.sample(1)
@pytest.mark.either_target
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_program(backend, program):
    backend.check_gradients(sequences([70, 9], [90, 30], mask="causal", program=program))


@slow
@pytest.mark.parametrize(
    "fields",
    [
        *({"depth": depth} for depth in (8, 40, 96, 160, 256, 320, 512)),
        *({"depth": a, "v_depth": b} for a, b in ((192, 128), (64, 256), (512, 64))),
        {"dtype": "f32"},
        {"dtype": "f32", "depth": 512},
        {"out_dtype": "f32"},
        {"q_offset": [7, 40], "kv_offset": 3},
        {"ragged_keys": True},
    ],
    ids=str,
)
def test_depths_types_and_positions(backend, fields):
    backend.check_gradients(sequences([70, 9], [140, 30], mask="causal", **fields))


@pytest.mark.parametrize("depth", [64, pytest.param(512, marks=slow)])
def test_the_generic_form(depth):
    Simulator("sm_80").check_gradients(sequences([70], [90], depth=depth, mask="causal"), wanted=["k", "v"])


@pytest.mark.either_target
@pytest.mark.parametrize("score", ["relative", pytest.param("alibi", marks=slow)])
def test_deterministic_gradients_repeat(backend, score):
    arguments = sequences([70, 40], [90, 70], mask="causal", score=score, sinks=True)
    first = backend.check_gradients(arguments, deterministic=True)
    other = Simulator(backend.target, seed=1) if isinstance(backend, Simulator) else backend
    for name, gradient in other.check_gradients(arguments, deterministic=True).items():
        assert_same_bits(gradient, first[name])


@slow
def test_a_callers_workspace_of_the_size_that_the_kernel_gives(backend):
    arguments = sequences([150, 70, 0], [200, 60, 5], mask="causal")
    kernel = backend.compile(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal(), backward=True)
    q, k, v, q_lens, kv_lens = (backend.put(arguments[name]) for name in ("q", "k", "v", "q_lens", "kv_lens"))
    lse = backend.empty((3, 2, q.shape[1]), np.float32)
    size = kernel.backward_workspace_bytes(q, q, k, v, q, lse, q_lens=q_lens, kv_lens=kv_lens)
    workspace = backend.put(np.full(size + 1, 7, np.uint8))[1:]
    backend.check_gradients(arguments, kernel, workspace=workspace)
    assert (backend.get(workspace) != 7).any()
    with pytest.raises(attnc.Error, match=f"needs {size} .* backward_workspace_bytes"):
        kernel.backward(q, q, k, v, q, lse, workspace=workspace[1:])
    entry = kernel.backward_entries["backward+by_head"]
    assert entry.cubin.startswith(b"\x7fELF") and "key_sums" in entry.ptx and entry.report.registers


def test_only_what_is_wanted_is_computed():
    def counts(wanted, **fields):
        found = entries(wanted=wanted, kv_heads=32, **fields)
        return [count for count in products(found, found.main) if count]

    assert counts("qkv") == [5]
    assert counts("qkv", deterministic=True) == [3, 4]
    assert (counts("q"), counts("k"), counts("v")) == ([3], [3], [2])


def test_memory_is_linear_in_the_tokens():
    found = entries(mask=attnc.masks.causal())
    for scratch in found.chain(found.main).scratch:
        assert sum(size.endswith("_size1") for size in scratch.sizes) == 1


def test_a_kernel_without_a_backward_pass_says_how_to_get_one():
    q, k, v = (dense(8, 8)[name] for name in "qkv")
    kernel = attnc.compile(attnc.Attention(q_heads=2, kv_heads=1, head_dim=64))
    with pytest.raises(attnc.Error, match="compile it with backward=True"):
        kernel.backward(q, q, k, v, q, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"page_size": 16}, "a paged cache has no gradients"),
        ({"kv_dtype": "e4m3"}, r"k is quantized \(e4m3\)"),
    ],
)
def test_caches_are_refused_by_name(fields, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(attnc.Attention(backward=True, **fields))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wanted": ["w"]}, "the inputs that have gradients are q, k, v"),
        ({"wanted": "q"}, "give a list"),
        ({"lse": None}, "lse is None, and this kernel needs it"),
        ({"d_lse": np.zeros((1, 2, 9), np.float32)}, r"d_lse is .*takes f32\[1, 2, 8\]"),
        ({"d_out": np.zeros((1, 8, 2, 64), np.float32)}, r"d_out is .*takes bf16\[1, 8, 2, 64\]"),
        ({"causal": True}, "backward got causal="),
    ],
)
def test_bad_arguments(change, message):
    q, k, v = (dense(8, 8)[name] for name in "qkv")
    kernel = attnc.compile(attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, backward=True))
    arguments = {"d_out": q, "q": q, "k": k, "v": v, "out": q, "lse": np.zeros((1, 2, 8), np.float32)}
    with pytest.raises(attnc.Error, match=message):
        kernel.backward(**arguments | change)


@slow
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize(("depth", "v_depth"), [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
def test_nothing_spills(target, depth, v_depth):
    found = entries(target, head_dim=depth, v_head_dim=v_depth, mask=attnc.masks.causal())
    report = found.compiled(found.main).report
    assert (report.spill_bytes, report.warnings) == (0, ())


@slow
def test_deepest_fp32_gradients_are_cut_to_fit_registers():
    Simulator("sm_80").check_gradients(sequences([2], [20], depth=512, heads=2, kv_heads=1, dtype="f32"))
