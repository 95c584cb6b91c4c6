"""What a call binds to a launch plan's names."""

import gc
import weakref
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc import simulator
from attnc.compiler.lang.tracing import self_contained
from attnc.runtime.choice import Choice
from attnc.runtime.simulation import simulating

from .probe_plan import normal, qkv


def compiled(**fields):
    return attnc.compile(attnc.Attention(q_heads=4, kv_heads=2, head_dim=64, **fields))


def test_dense_call(recorder):
    q, k, v = qkv()
    out, lse = attnc.attention(q, k, v[..., :32], return_lse=True)
    bound = recorder.last
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 5, 4, 32), q.dtype, (2, 4, 5), np.float32)
    assert (bound.v, bound.v_sizes, bound.v_strides) == (v.ctypes.data, (2, 7, 2, 32), (896, 128, 64, 1))
    assert (bound.out, bound.lse, bound.lse_strides) == (out.ctypes.data, lse.ctypes.data, (20, 5, 1))
    assert (bound.batch, bound.scale, bound.has_q_offset, bound.kv_lens, bound.sm_count) == (
        2,
        0.125,
        0,
        0,
        4,
    )
    assert np.isnan(out.astype(np.float32)).all() and np.isnan(lse).all(), "fresh results start as junk"


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        (lambda x: x[..., 8:72], False),
        (lambda x: x[..., :64].swapaxes(1, 2).copy().swapaxes(1, 2), False),
        (lambda x: np.broadcast_to(x[:1, :, :1, :64], (2, 7, 2, 64)), False),
        (lambda x: x[..., 1:65], True),
        (lambda x: x[..., ::2], True),
        (lambda x: x[:, ::-1, :, :64], True),
        (lambda x: x[..., :68].copy()[..., :64], True),
    ],
)
def test_copies_only_what_tma_cannot_address(recorder, view, copied):
    (q, _, v), k = qkv(), view(normal(2, 7, 2, 128))
    attnc.attention(q, k, v)
    assert (recorder.last.k != k.ctypes.data) == copied
    strides = [2 * stride for stride in recorder.last.k_strides]
    seen = np.ndarray(k.shape, np.uint16, recorder.last.memory["k"], strides=strides)
    np.testing.assert_array_equal(seen, k.view(np.uint16))


def test_axes_of_size_one_get_strides_that_tma_accepts(recorder):
    q, k, v = qkv(batch=1, keys=1, kv_heads=1)
    attnc.attention(q, np.ndarray(k.shape, k.dtype, k.view(np.uint16), strides=(2, 6, -2, 2)), v)
    assert (recorder.last.k, recorder.last.k_strides) == (k.ctypes.data, (64, 64, 64, 1))


@pytest.mark.parametrize("first", [0, 3])
def test_result_lands_in_out(recorder, first):
    recorder.copy_q_to_out()
    q, k, v = qkv()
    out = np.zeros(q.size + 3, q.dtype)[first : first + q.size].reshape(q.shape)
    assert attnc.attention(q, k, v, out=out) is out
    assert (recorder.last.out == out.ctypes.data) == (first == 0)
    np.testing.assert_array_equal(out, q)


def test_int64_lengths_and_pages_are_read_in_place(recorder):
    table, lengths, pool = np.array([[0, 2], [1, 99]]), np.array([20, 3]), normal(3, 16, 2, 64)
    attnc.attention(qkv()[0], pool, pool, page_table=table, kv_lens=lengths)
    bound = recorder.last
    assert (bound.page_table, bound.page_table_strides) == (table.ctypes.data, (4, 2))
    assert (bound.kv_lens, bound.kv_lens_strides) == (lengths.ctypes.data, (2,))
    assert recorder.problems[0].page_size == 16


def test_ragged_self_attention(recorder):
    k = normal(9, 2, 64)
    out, lse = attnc.attention(normal(9, 4, 64), k, k, cu_seqlens_q=[0, 4, 4, 9], return_lse=True)
    bound, (problem,) = recorder.last, recorder.problems
    assert (out.shape, lse.shape, bound.q_sizes, bound.batch) == ((9, 4, 64), (4, 9), (1, 9, 4, 64), 3)
    assert problem.queries.starts and problem.keys.starts
    assert recorder.contents("cu_seqlens_k", np.int64) == [0, 4, 4, 9]


def test_offsets(recorder):
    attnc.attention(*qkv(), q_offset=0, kv_offset=np.array([5, 6], np.int32))
    assert (recorder.last.has_q_offset, recorder.last.q_offsets) == (1, 0)
    assert recorder.contents("kv_offsets", np.int32) == [5, 6]
    attnc.attention(*qkv(), q_offset=np.array(3), kv_offset=np.int64(-2))
    bound = recorder.last
    assert (bound.q_offsets_sizes, bound.q_offsets_strides) == ((2,), (0,))
    assert bound.kv_offset == -2


def test_sinks_and_cache_scales_become_f32(recorder):
    q, k, _ = qkv()
    cache, sinks = k.astype(ml_dtypes.float8_e4m3fn), np.arange(4).astype(q.dtype)
    attnc.attention(q, cache, cache, sinks=sinks, k_scale=0.5, v_scale=np.array([2.0, 3.0]))
    assert recorder.contents("sinks", np.float32) == [0, 1, 2, 3]
    assert recorder.contents("k_scale", np.float32)[0] == 0.5
    assert (recorder.last.k_scale_sizes, recorder.last.k_scale_strides) == ((2,), (0,))
    assert recorder.contents("v_scale", np.float32) == [2, 3]


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"tokens": 0}])
def test_no_queries_compile_and_launch_nothing(recorder, sizes):
    q, k, v = qkv(**sizes)
    out, lse = attnc.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.size, recorder.problems, recorder.launches) == (q.shape, 0, [], [])


def test_no_keys_still_launch(recorder):
    attnc.attention(*qkv(keys=0))
    assert recorder.last.k_sizes == (2, 0, 2, 64) and recorder.last.k > 2**16 and recorder.last.k % 16 == 0


def test_workspace_is_aligned_and_dirty(recorder):
    recorder.plan = {"workspace_bytes": "batch * 8"}
    kernel, arrays = compiled(), qkv()
    workspace = np.zeros(kernel.workspace_bytes(*arrays) + 1, np.uint8)[1:]
    kernel(*arrays, workspace=workspace)
    assert recorder.last.workspace % 256 == 0 <= recorder.last.workspace - workspace.ctypes.data < 256
    assert recorder.contents("workspace", np.int32) == [-1] * 4
    with pytest.raises(attnc.Error, match=f"workspace is u8.*needs {workspace.size}"):
        kernel(*arrays, workspace=workspace[1:])


def test_scale_that_is_not_positive_takes_another_entry(recorder):
    for scale in (1.0, 2.0, -1.0, 0.0, 1e-60):
        attnc.attention(*qkv(), scale=scale)
    assert [problem.positive_scale for problem in recorder.problems] == [True, False]


def test_entries_compile_when_looked_up(recorder):
    kernel = compiled()
    main, *others = kernel.entries
    assert (kernel.entries[main].cubin, len(recorder.problems)) == (kernel.cubin, 1)
    assert [entry.ptx for entry in kernel.entries.values()] == ["ptx"] * (len(others) + 1)
    assert {problem.positive_scale for problem in recorder.problems} == {True, False}


def test_captured_constant_makes_a_new_kernel_and_a_captured_array_does_not(recorder):
    def mask(b, h, q_idx, kv_idx):
        return kv_idx < attnc.table(lengths)[b] + reach

    for reach, lengths in ((1, np.array([1, 2])), (1, np.array([3, 4, 5])), (2, np.array([6, 7]))):
        attnc.attention(*qkv(), mask=attnc.masks.all_of(attnc.masks.causal(), mask))
        assert (recorder.contents("table0", np.int64), len(recorder.problems)) == (lengths.tolist(), reach)


def test_one_call_form_keeps_no_array_alive(recorder):
    ids = np.zeros(7, np.int32)
    attnc.attention(*qkv(), mask=attnc.masks.document(ids))
    alive = weakref.ref(ids)
    del ids
    gc.collect()
    assert alive() is None


def test_table_sizes_are_run_time_values(recorder):
    kernel = compiled(score=attnc.scores.relative(attnc.table(name="logits", dtype="f32", ndim=2)))
    for extent in (3, 0, 11):
        kernel(*qkv(), tables={"logits": np.zeros((4, extent), np.float32)})
        assert recorder.last.table0_sizes == (4, extent)
        assert recorder.contents("table2", np.int32)[0] == extent


def test_simulating_sets_options_and_collects_results(recorder):
    recorder.on_launch = lambda bound: "result"
    with simulating(seed=5, sm_count=1, transform=str.upper, trace=True) as results:
        attnc.attention(*qkv())
    bound = recorder.last
    assert (results, bound.ptx, bound.sm_count) == (["result"], "PTX", 1)
    assert (bound.options["seed"], bound.options["trace"]) == (5, True)


def test_simulator_faults_are_attnc_errors(recorder):
    def fail(bound):
        raise simulator.Deadlock("nobody arrives")

    recorder.on_launch = fail
    with pytest.raises(attnc.Error, match="nobody arrives"):
        attnc.attention(*qkv())


def test_pytorch(recorder):
    torch = pytest.importorskip("torch")
    recorder.copy_q_to_out()
    q, k = torch.randn(2, 5, 4, 64).bfloat16(), torch.randn(2, 7, 2, 65).bfloat16()[..., 1:]
    out, lse = attnc.attention(q, k, k, sinks=torch.ones(4).half(), return_lse=True)
    assert torch.equal(out, q) and (lse.dtype, recorder.contents("sinks", np.float32)) == (
        torch.float32,
        [1] * 4,
    )
    assert recorder.contents("k", np.int16) == k.contiguous().view(torch.int16).flatten().tolist()
    with pytest.raises(attnc.Error, match=r"q cannot be used.*gradient"):
        attnc.attention(q.requires_grad_(), k, k)
    with pytest.raises(attnc.Error, match=r"k cannot be used.*meta"):
        attnc.attention(q.detach(), k.to("meta"), k)


def test_jax(recorder):
    jax = pytest.importorskip("jax")
    recorder.copy_q_to_out()
    q, k, v = (jax.device_put(array, jax.devices("cpu")[0]) for array in qkv())
    outs = [attnc.attention(x, k, v, sinks=x[0, 0, :, 0]) for x in (q, q + 1)]
    assert isinstance(outs[0], jax.Array) and (outs[0] == q).all() and (outs[1] == q + 1).all()
    assert recorder.contents("sinks", np.float32) == (q + 1)[0, 0, :, 0].tolist()
    with pytest.raises(attnc.Error, match=r"jax\.jit"):
        jax.jit(attnc.attention)(q, k, v)
    with pytest.raises(attnc.Error, match="read-only"):
        attnc.attention(q, k, v, out=q + 0)


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_dlpack(recorder):
    recorder.copy_q_to_out()
    q, k = normal(2, 5, 4, 64, dtype=np.float16), normal(2, 7, 4, 64, dtype=np.float16)[:, :, 2:]
    out = attnc.attention(Foreign(q), Foreign(k), Foreign(k), out=Foreign(np.zeros_like(q)))
    assert (recorder.last.k, recorder.last.k_strides) == (k.ctypes.data, (1792, 256, 64, 1))
    np.testing.assert_array_equal(out.array, q)
    with pytest.raises(attnc.Error, match="pass out="):
        attnc.attention(Foreign(q), k, k)


def test_cluster_reaches_the_simulator(recorder):
    recorder.plan = {"cluster": 2, "overlaps": True}
    attnc.attention(*qkv(batch=3))
    assert (recorder.last.options["grid"], recorder.last.options["cluster"]) == ((4, 1, 1), (2, 1, 1))


@pytest.fixture
def choices(monkeypatch):
    calls, flags = [], Choice.flags
    monkeypatch.setattr(Choice, "flags", lambda self, call: calls.append(call) or flags(self, call))
    return calls


def test_entry_is_chosen_from_all_the_query_tokens(recorder, choices):
    k = normal(9, 2, 64)
    attnc.attention(*qkv())
    attnc.attention(normal(9, 4, 64), k, k, cu_seqlens_q=[0, 4, 4, 9])
    seen = [(call["batch"], call["max_q_len"], call["total_q"]) for call in choices]
    assert seen == [(2, 5, 10), (3, 9, 9)]


def test_batch_invariant_entry_ignores_the_calls_shapes(recorder):
    kernel = compiled(batch_invariant=True, max_q_len=5)
    kernel(*qkv())
    kernel(*qkv(batch=1, tokens=1, keys=900))
    assert len(recorder.problems) == 1 and kernel._entries.main.short_queries


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("max_q_len", [None, 1, 40])
@pytest.mark.parametrize("ragged", [False, True])
def test_entries_hold_all_that_a_call_can_need(recorder, ragged, max_q_len, batch_invariant):
    kernel = compiled(ragged=ragged, max_q_len=max_q_len, batch_invariant=batch_invariant)
    listed = [entry.cubin for entry in kernel.entries.values()]
    calls = product(
        (1, 3, 500), (1, 20, 3000), (5, 10**5), ((None, False), (1, False), (1, True), (4, False))
    )
    row = normal(64)
    for batch, q_len, kv_len, (num_splits, partials) in calls:
        q_len = min(q_len, max_q_len or q_len)
        q = np.broadcast_to(row, (q_len, 4, 64) if ragged else (batch, q_len, 4, 64))
        k = np.broadcast_to(row, (batch, kv_len, 2, 64))
        offsets = np.zeros(batch + 1, np.int32) if ragged else None
        kernel.workspace_bytes(q, k, k, cu_seqlens_q=offsets, num_splits=num_splits, return_partials=partials)
    assert len(recorder.problems) == len(listed)


@pytest.mark.parametrize("named", [False, True])
def test_rows_of_another_length_get_their_own_kernel(recorder, named):
    def mask(b, h, q_idx, kv_idx):
        chosen = attnc.table(name="chosen", dtype="i64", ndim=2) if named else attnc.table(array)
        return (chosen[q_idx] == kv_idx).any(-1)

    if named:
        self_contained(mask)  # as an operator's functions are
    for length in (2, 3, 2):
        array = np.zeros((7, length), np.int64)
        attnc.attention(*qkv(), mask=mask, tables={"chosen": array} if named else None)
    reads = [sum(node.op == "lookup" for node in each.nodes) for each in recorder.problems]
    assert (reads, len(recorder.launches)) == ([2, 3], 3)


def test_a_compiled_kernel_refuses_rows_of_another_length(recorder):
    chosen = attnc.table(name="chosen", dtype="i64", ndim=2, row_length=2)
    spec = attnc.Attention(q_heads=4, kv_heads=2, head_dim=64, mask=lambda b, h, i, j: (chosen[i] == j).any())
    kernel = attnc.compile(spec)
    kernel(*qkv(), tables={"chosen": np.zeros((9, 2), np.int64)})
    with pytest.raises(
        attnc.Error, match=r"tables\['chosen'\] is i64\[9, 3\]; this kernel takes i64\[any, 2\]"
    ):
        kernel(*qkv(), tables={"chosen": np.zeros((9, 3), np.int64)})
    assert len(recorder.launches) == 1
