"""What a call binds for its types, its partial results and a merge."""

import ctypes
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.compiler import cache
from attnc.compiler.graph import MergeProblem
from attnc.kernels import schedules

from . import probe_plan
from .probe_plan import normal, qkv

OUTS, LSES = normal(3, 2, 5, 4, 64), normal(3, 2, 4, 5, dtype=np.float32)


def operand_types(problem):
    """The type that each array is multiplied in, and the one that it is stored in."""
    products = [node for node in problem.nodes if "rounded" in node.attrs]
    operands = [(arg.attrs, node) for node in products for arg in node.args if arg.op == "operand"]
    return {attrs["array"]: (product.attrs["rounded"], attrs["stored"]) for attrs, product in operands}


def test_output_type_is_compiled_in(recorder):
    outs = [attnc.attention(*qkv(), out_dtype=dtype) for dtype in (None, "f32", np.float16, np.dtype("f4"))]
    assert [out.dtype.name for out in outs] == ["bfloat16", "float32", "float16", "float32"]
    assert [problem.outputs[0].stored for problem in recorder.problems] == ["bf16", "f32", "f16"]


def test_fp32_inputs(recorder):
    out = attnc.attention(*(x.astype(np.float32) for x in qkv()))
    assert out.dtype == np.float32
    assert operand_types(recorder.problems[0]) == dict.fromkeys("qkv", ("f32", "f32"))


def test_fp8_queries_are_multiplied_as_fp16_and_scaled_by_head(recorder):
    arrays = [x.astype(ml_dtypes.float8_e4m3fn) for x in qkv()]
    out = attnc.attention(*arrays, q_scale=[1, 2, 3, 4])
    assert (out.dtype, recorder.contents("q_scale", np.float32)) == (ml_dtypes.bfloat16, [1, 2, 3, 4])
    attnc.attention(*arrays, q_scale=0.5)
    assert (recorder.contents("q_scale", np.float32)[0], recorder.last.q_scale_strides) == (0.5, (0,))
    (problem,) = recorder.problems
    assert operand_types(problem) == dict.fromkeys("qkv", ("f16", "e4m3"))
    indices = {node.attrs["array"]: node.args[-1].op for node in problem.nodes if node.op == "lookup"}
    assert indices == {"q_scale": "head", "k_scale": "kv_head", "v_scale": "kv_head"}


@pytest.mark.parametrize("ragged", [False, True])
def test_partials_are_views_with_the_split_first(recorder, ragged):
    def number_the_elements(bound):
        for name in ("partial_out", "partial_max", "partial_sum"):
            numbers = np.arange(len(bound.memory[name]) // 4, dtype=np.float32)
            ctypes.memmove(getattr(bound, name), numbers.ctypes.data, numbers.nbytes)

    recorder.on_launch = number_the_elements
    arrays, options = ([x[0, :5] for x in qkv()], {"cu_seqlens_q": [0, 2, 5]}) if ragged else (qkv(), {})
    out, lse, partials = attnc.attention(
        *arrays, **options, num_splits=3, return_lse=True, return_partials=True
    )
    assert partials.out.shape == (3, *out.shape) and partials.max.shape == partials.sum.shape == (
        3,
        *lse.shape,
    )
    assert partials.out.ctypes.data == recorder.last.partial_out
    for planned in (
        np.moveaxis(partials.out, 0, -2),
        *(np.moveaxis(x, 0, -1).swapaxes(-2, -3) for x in partials[1:]),
    ):
        np.testing.assert_array_equal(planned.ravel(), np.arange(planned.size))


def test_partials_take_the_split_entry_even_for_one_split(recorder, monkeypatch):
    splits, default = [], schedules.default_schedule
    monkeypatch.setattr(
        schedules,
        "default_schedule",
        lambda *args, **kind: splits.append(kind["split_keys"]) or default(*args, **kind),
    )
    _, partials = attnc.attention(*qkv(), num_splits=1, return_partials=True)
    assert (splits, partials.max.shape) == ([True], (1, 2, 4, 5))
    attnc.attention(*qkv(), num_splits=2)
    assert (recorder.last.partial_out, recorder.last.partial_max, recorder.last.partial_sum) == (0, 0, 0)


def test_partials_are_refused_by_a_kernel_that_would_not_write_them(recorder, monkeypatch):
    compiled = probe_plan.compiled()
    compiled.plan = replace(compiled.plan, launches=(replace(compiled.plan.launches[0], parameters=()),))
    monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: compiled)
    with pytest.raises(attnc.Error, match="does not split keys"):
        attnc.attention(*qkv(), num_splits=2, return_partials=True)


def test_merge_reads_strided_parts_in_place(recorder):
    outs, lses = np.moveaxis(normal(2, 5, 4, 3, 64), 3, 0), normal(5, 4, 2, 3, dtype=np.float32).T
    out, lse = attnc.merge(outs, lses, [1, 2, 3, 4], out_dtype="f32")
    bound = recorder.last
    assert recorder.problems == [MergeProblem(64, "bf16", "f32", sinks=True)]
    assert (bound.parts, bound.parts_sizes, bound.parts_strides) == (
        outs.ctypes.data,
        outs.shape,
        (64, 3840, 768, 192, 1),
    )
    assert (bound.part_lses, bound.part_lses_strides) == (lses.ctypes.data, (1, 3, 6, 24))
    assert (out.shape, out.dtype, lse.shape) == ((2, 5, 4, 64), np.float32, (2, 4, 5))
    assert recorder.contents("sinks", np.float32) == [1, 2, 3, 4]


def test_merge_stacks_ragged_parts(recorder):
    out, lse = attnc.merge(list(OUTS[:, 0]), tuple(LSES[:, 0].astype(np.float64)))
    bound = recorder.last
    assert (bound.parts_sizes, bound.part_lses_sizes, bound.lse_sizes) == (
        (3, 1, 5, 4, 64),
        (3, 1, 4, 5),
        (1, 4, 5),
    )
    assert (out.shape, out.dtype, lse.shape) == ((5, 4, 64), OUTS.dtype, (4, 5))
    assert bound.memory["parts"] == OUTS[:, 0].tobytes() and bound.memory["part_lses"] == LSES[:, 0].tobytes()


def test_merge_of_no_tokens_compiles_nothing(recorder):
    out, lse = attnc.merge(OUTS[:, :, :0], LSES[..., :0])
    assert (out.shape, lse.shape, recorder.problems) == ((2, 0, 4, 64), (2, 4, 0), [])


@pytest.mark.parametrize("name", ["torch", "jax.numpy"])
def test_frameworks_stack_and_permute_their_own_arrays(recorder, name):
    framework = pytest.importorskip(name)
    place = framework.asarray
    if name != "torch":
        jax = pytest.importorskip("jax")
        place = lambda x: jax.device_put(x, jax.devices("cpu")[0])  # noqa: E731
    q, k, v = (place(x.astype(np.float16)) for x in qkv())
    _, partials = attnc.attention(q, k, v, num_splits=3, return_partials=True, out_dtype=framework.float32)
    out, lse = attnc.merge(list(partials.out), partials.max)
    assert (type(out), out.shape, lse.shape) == (type(q), q.shape, (2, 4, 5))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"outs": []}, "outs is empty"),
        ({"outs": OUTS[:0], "lses": LSES[:0]}, "one or more parts"),
        ({"outs": [OUTS[0], 1.0]}, r"outs\[1\] cannot be used"),
        ({"outs": [OUTS[0], OUTS[1, :1]]}, r"outs\[1\] is .*bf16\[1, 5, 4, 64\]"),
        ({"outs": OUTS[0, 0]}, r"outs is bf16\[5, 4, 64\]"),
        ({"outs": OUTS.astype(np.float64)}, "outs is f64"),
        ({"outs": OUTS[..., :20]}, "multiple of 8"),
        ({"lses": LSES.swapaxes(2, 3)}, r"lses is f32\[3, 2, 5, 4\].*\[3, 2, 4, 5\]"),
        ({"lses": list(LSES[:2])}, r"lses is f32\[2, 2, 4, 5\]"),
        ({"lses": None}, "lses cannot be used"),
        ({"sinks": np.zeros(3)}, r"sinks is f64\[3\]"),
        ({"out_dtype": "i32"}, "out_dtype is i32"),
        ({"stream": 0}, "stream was given"),
    ],
)
def test_bad_merge(recorder, change, words):
    with pytest.raises(attnc.Error, match=words):
        attnc.merge(**{"outs": OUTS, "lses": LSES, **change})
    assert not recorder.launches
