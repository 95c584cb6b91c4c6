"""MLA decode's shapes and call options, on the BF16 cache."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for, placed

from ..support.backends import assert_right, assert_same_bits
from ..support.inputs import latent


@pytest.mark.sample(1)
@pytest.mark.parametrize("q_len", range(1, 9))
def test_query_tokens(backend, q_len):
    backend.check(latent([130], q_len))


@pytest.mark.slow
def test_one_head(backend):
    backend.check(latent([150, 3], 8, heads=1))


@pytest.mark.memcheck
def test_tails(backend):
    backend.check(latent([1, 63, 64, 65, 127, 128, 129]))


@pytest.mark.memcheck
def test_empty_sequences_and_splits(backend):
    out, _ = backend.check(latent([0, 70, 0]) | {"num_splits": 5})
    assert not out[[0, 2]].astype(np.float32).any()


@pytest.mark.sample(1)
@pytest.mark.parametrize("heads", [100, 128])
def test_two_ctas_that_divide_the_heads(backend, heads):
    if backend.target != "sm_90a":
        pytest.skip("on sm_100a a pair shares its MMAs, which takes another schedule")
    spec = attnc.MLADecode(heads=heads, max_q_len=2, mask=attnc.masks.causal(), sinks=True)
    default = attnc.compile(spec, backend.target).report.schedule
    kernel = attnc.compile(
        spec, backend.target, default.replace(ctas=2, packed_heads=128, work_queue="static")
    )
    arguments = latent([130], 2, heads=heads)
    given = {name: value for name, value in arguments.items() if name != "cache"} | {"num_splits": 1}
    backend.check(given, expected_for(arguments, backend.target), kernel)


def test_no_queries(backend):
    out, lse = backend.run(latent([70, 3], q_len=0))
    assert out.shape == (2, 0, 16, 512) and lse.shape == (2, 16, 0)


def test_offsets(backend):
    backend.check(latent([150, 90], 2) | {"q_offset": np.array([120, 3], np.int32), "kv_offset": 4})


def test_shared_pages_and_int64_indices(backend):
    arguments = latent([150, 140])
    table = arguments["page_table"].astype(np.int64)
    table[1, :2] = table[0, :2]
    backend.check(arguments | {"page_table": table, "kv_lens": arguments["kv_lens"].astype(np.int64)})


def test_sink_counts_once(backend):
    def flatten(arguments):
        arguments["q"][:] = 0
        arguments["kv_cache"][~np.isnan(arguments["kv_cache"])] = 1

    arguments = latent([200], change=flatten) | {"num_splits": 3}
    out, _ = backend.check(arguments)
    share = 200 / (200 + np.exp(arguments["sinks"]))
    np.testing.assert_allclose(out[0, 0, :, 0].astype(np.float32), share, rtol=2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.0, -0.05])
def test_scale_that_is_not_positive(backend, scale):
    backend.check(latent([150, 3]) | {"scale": scale})


def test_partials_merge_to_the_result(backend):
    arguments = latent([200, 3]) | {"num_splits": 3}
    _, partials = backend.call(arguments, return_partials=True)
    with np.errstate(divide="ignore"):
        lses = backend.put(
            np.ascontiguousarray(backend.get(partials.max) + np.log(backend.get(partials.sum)))
        )
    merged = backend.merge(partials.out, lses, backend.put(arguments["sinks"]), out_dtype="bf16")
    assert_right(expected_for(arguments), *merged)


def test_compiled_kernel_with_a_dirty_workspace(backend):
    arguments = latent([200, 3])
    spec = attnc.MLADecode(heads=16, mask=attnc.masks.causal(), sinks=True)
    kernel = attnc.compile(spec, target=backend.target)
    arrays = {name: value for name, value in arguments.items() if name not in ("cache", "mask")}
    size = kernel.workspace_bytes(**placed(arrays, backend.put))
    out, _ = backend.check(arguments | {"workspace": np.full(size, 0xFF, np.uint8)}, kernel=kernel)
    assert_same_bits(out, backend.run(arguments)[0])
    assert kernel.report.spill_bytes == 0


@pytest.mark.slow
def test_batch_invariance(backend):
    batch = latent([700, 130, 3]) | {"num_splits": None, "batch_invariant": True}
    alone = batch | {name: batch[name][:1] for name in ("q", "page_table", "kv_lens")}
    for together, apart in zip(backend.check(batch), backend.run(alone)):
        assert_same_bits(np.ascontiguousarray(together[:1]), apart)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["bf16", "fp8_flashmla"])
def test_graph_replays_with_new_lengths(gpu, cache):
    arguments = latent([700, 130], cache=cache)
    on_gpu = placed(arguments, gpu.put)
    attnc.mla_decode(**on_gpu)
    graph = gpu.torch.cuda.CUDAGraph()
    with gpu.torch.cuda.graph(graph):
        out = attnc.mla_decode(**on_gpu)
    shorter = np.array([333, 1], np.int32)
    on_gpu["kv_lens"].copy_(gpu.put(shorter))
    graph.replay()
    assert_right(expected_for(arguments | {"kv_lens": shorter}), gpu.get(out))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["bf16", "fp8_flashmla"])
def test_pages_past_four_gibibytes(gpu, cache):
    arguments = latent([700, 130], cache=cache)
    on_gpu = placed(arguments, gpu.put)
    pages, skipped = on_gpu["kv_cache"], 2**32 // arguments["kv_cache"][0].nbytes + 1
    pool = pages.new_empty((skipped + len(pages), *pages.shape[1:]))
    pool[skipped:] = pages
    table = on_gpu["page_table"].clamp(0, len(pages) - 1) + skipped
    out = attnc.mla_decode(**on_gpu | {"kv_cache": pool, "page_table": table})
    assert_right(expected_for(arguments), gpu.get(out))
