"""Streams, threads, CUDA graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for, placed

from ..support.backends import Gpu, assert_right
from ..support.inputs import dense, sequences

pytestmark = pytest.mark.gpu


def split_decode(kv_lens, seed=0):
    """Splitting needs a workspace, which concurrent calls must not share."""
    fields = {"heads": 8, "kv_heads": 2, "depth": 128, "page_size": 16, "mask": "causal", "sinks": True}
    return {**sequences([1] * len(kv_lens), kv_lens, seed=seed, **fields), "num_splits": 4}


PROBLEMS = {
    "prefill": lambda seed: dense(300, 400 + 50 * seed, batch=2, mask="causal", seed=seed),
    "decode": lambda seed: split_decode([3000, 500 + seed], seed),
}
problems = pytest.mark.parametrize("problem", PROBLEMS)


@pytest.mark.parametrize("how", ["current", "argument"])
def test_runs_on_the_callers_stream(gpu, how):
    """Q arrives late on that stream, so a launch on any other reads zeros."""
    torch, arguments = gpu.torch, dense(300, 400, mask="causal")
    q, stream = gpu.put(arguments["q"]), torch.cuda.Stream()
    late = placed(arguments, gpu.put) | {"q": torch.zeros_like(q)}
    gpu.call(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        gpu.stall()
        late["q"].copy_(q)
        out = gpu.call(late) if how == "current" else None
    if how == "argument":
        out = gpu.call(late, stream=stream)
    torch.cuda.synchronize()
    assert_right(expected_for(arguments), gpu.get(out))


@problems
def test_two_streams_at_once(gpu, problem):
    torch, everything = gpu.torch, [PROBLEMS[problem](seed) for seed in range(2)]
    on_device = [placed(arguments, gpu.put) for arguments in everything]
    gpu.call(on_device[0])
    torch.cuda.synchronize()
    outs = [[], []]
    for arguments, its_outs in zip(on_device, outs):
        with torch.cuda.stream(torch.cuda.Stream()):
            gpu.stall()
            its_outs += [gpu.call(arguments) for _ in range(20)]
    torch.cuda.synchronize()
    for arguments, its_outs in zip(everything, outs):
        assert_right(expected_for(arguments), gpu.get(its_outs[0]))
        assert all(torch.equal(out, its_outs[0]) for out in its_outs)


@problems
def test_threads_at_once(gpu, problem):
    everything = [PROBLEMS[problem](seed) for seed in range(4)]

    def work(arguments):
        with gpu.torch.cuda.stream(gpu.torch.cuda.Stream()):
            on_device = placed(arguments, gpu.put)
            return [gpu.get(out) for out in [gpu.call(on_device) for _ in range(8)]]

    with ThreadPoolExecutor(4) as pool:
        for arguments, outs in zip(everything, pool.map(work, everything)):
            expected = expected_for(arguments)
            for out in outs:
                assert_right(expected, out)


def test_thread_that_has_never_touched_cuda(gpu):
    arguments = dense(70, 90)
    on_device = placed(arguments, gpu.put)
    out = gpu.call(on_device).fill_(np.nan)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.call, on_device, out=out).result()
    assert_right(expected_for(arguments), gpu.get(out))


def assert_replays(gpu, first, *later):
    """Capture a call with `first`, then replay it after copying each of `later` into the same arrays."""
    torch, on_device = gpu.torch, placed(first, gpu.put)
    gpu.call(on_device, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = gpu.call(on_device, return_lse=True)
    for arguments in (first, *later):
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                on_device[name].copy_(gpu.put(value))
        out.fill_(np.nan)
        graph.replay()
        assert_right(expected_for(arguments), gpu.get(out), gpu.get(lse))


def test_graph_replays_with_new_values_and_offsets(gpu):
    def arguments(seed, offsets):
        return {**dense(300, 400, batch=2, mask="causal", seed=seed), "q_offset": np.array(offsets, np.int32)}

    assert_replays(gpu, arguments(0, [100, 0]), arguments(1, [-200, 350]))


def test_graph_replays_with_a_new_mask_table(gpu):
    arguments = dense(600, 600, batch=2)
    ids = np.tile(np.arange(600, dtype=np.int32) // 150, (2, 1))
    ids_on_device, on_device = gpu.put(ids), placed(arguments, gpu.put)
    on_device["mask"] = attnc.masks.document(ids_on_device)
    gpu.call(on_device)
    graph = gpu.torch.cuda.CUDAGraph()
    with gpu.torch.cuda.graph(graph):
        out = gpu.call(on_device)
    ids %= 2
    ids_on_device.copy_(gpu.put(ids))
    graph.replay()
    assert_right(expected_for({**arguments, "mask": lambda b, h, i, j: ids[b, i] == ids[b, j]}), gpu.get(out))


@pytest.mark.parametrize("options", [{"num_splits": None}, {"num_splits": None, "batch_invariant": True}])
def test_graph_replays_with_new_lengths_and_pages(gpu, options):
    lengths = ([4000, 16, 1200], [16, 1200, 4000], [1216, 3999, 0])
    assert_replays(gpu, *(split_decode(kv_lens, seed) | options for seed, kv_lens in enumerate(lengths)))


def test_overlapping_launches_see_nothing_of_the_call_before(gpu):
    """Each call has the same workspace, with the last one's counter and partial results still in it."""
    random, longest = np.random.default_rng(0), np.array([20_000, 9000, *[100] * 148], np.int32)
    arguments = sequences([1] * len(longest), longest, heads=8, kv_heads=2, depth=128, page_size=16)
    lengths = [random.integers(longest // 2, longest, dtype=np.int32) for _ in range(6)]
    on_device, all_lengths = placed(arguments, gpu.put), gpu.put(np.stack(lengths))
    gpu.call(on_device)
    graph, outs = gpu.torch.cuda.CUDAGraph(), []
    with gpu.torch.cuda.graph(graph):
        for row in all_lengths:
            gpu.torch.add(row, 0, out=on_device["kv_lens"])
            outs.append(gpu.call(on_device))
    graph.replay()
    for kv_lens, out in zip(lengths, outs):
        assert_right(expected_for({**arguments, "kv_lens": kv_lens}), gpu.get(out))


def test_graph_replays_with_new_ragged_offsets(gpu):
    lengths = ([500, 20, 80], [1, 599, 0])
    assert_replays(gpu, *(sequences(each, each, mask="causal", ragged=True) for each in lengths))


def test_graph_replays_a_merge_of_partials(gpu):
    torch, first, second = gpu.torch, split_decode([3000, 500]), split_decode([500, 3000], seed=1)
    on_device = placed(first, gpu.put)

    def merged():
        _, partials = gpu.call(on_device, return_partials=True)
        lses = partials.max + partials.sum.log()
        return attnc.merge(list(partials.out), list(lses), on_device["sinks"], out_dtype=torch.bfloat16)

    merged()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = merged()
    for name, value in second.items():
        if isinstance(value, np.ndarray):
            on_device[name].copy_(gpu.put(value))
    graph.replay()
    assert_right(expected_for(second), *map(gpu.get, results))


@problems
def test_calls_in_flight_keep_their_own_addresses(gpu, problem):
    """The calls share one buffer of parameters, which is rewritten before the earlier ones have run."""
    arguments = PROBLEMS[problem](0)
    everything = [
        arguments | {"v": (arguments["v"] * 2**turn).astype(arguments["v"].dtype)} for turn in range(3)
    ]
    on_device = [placed(each, gpu.put) for each in everything]
    gpu.call(on_device[0])
    gpu.stall()
    for each, out in zip(everything, [gpu.call(each) for each in on_device]):
        assert_right(expected_for(each), gpu.get(out))


def test_second_device(gpu):
    if gpu.torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for backend in (gpu, Gpu(1), gpu):
        backend.check(dense(300, 400, mask="causal"))
        assert gpu.torch.cuda.current_device() == 0
