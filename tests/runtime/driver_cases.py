"""The GPU path, through the real cuda-python, on a fake libcuda. test_driver.py runs this file."""

import ctypes
import struct
import threading
import weakref
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import attnc
from attnc.compiler import cache
from attnc.runtime import frameworks
from attnc.runtime.driver import Gpu

from . import probe_plan
from .fake_libcuda import CLUSTERED_SMS, GLOBAL_MODE, L2_BYTES, RELAXED_MODE, SM_COUNT, FakeDriver
from .probe_plan import unpack


class OnGpu(np.ndarray):
    gpu = 0


class FakeFramework(frameworks.NumPy):
    synchronous, stream = False, 7

    def describe(self, array):
        address, layout = super().describe(array)
        return address, layout._replace(device=array.gpu)

    def empty(self, like, shape, dtype):
        array, address = super().empty(like, shape, dtype)
        self.allocations.append((array, self.stream))
        return to_gpu(array, like.gpu), address

    def current_stream(self, device):
        return self.stream

    @contextmanager
    def on_stream(self, stream, device):
        self.stream, previous = stream, self.stream
        yield
        self.stream = previous


def to_gpu(array, gpu=0):
    view = np.asarray(array).view(OnGpu)
    view.gpu = gpu
    return view


def qkv(gpu=0, **sizes):
    return [to_gpu(array, gpu) for array in probe_plan.qkv(**sizes)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def driver(library):
    library.reset()
    library.parameter_sizes = probe_plan.SIZES
    yield library
    assert (library.thread.contexts, library.thread.mode) == ([], GLOBAL_MODE)


@pytest.fixture(autouse=True)
def framework():
    frameworks.FRAMEWORKS[OnGpu] = framework = FakeFramework()
    framework.allocations = []
    return framework


@pytest.fixture
def build(monkeypatch, driver, request):
    def build(target="sm_90a", mask=None, score=None, **plan):
        compiled = probe_plan.compiled(cubin=request.node.name.encode(), **plan)
        monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: compiled)
        return attnc.compile(
            attnc.Attention(q_heads=4, kv_heads=2, head_dim=64, mask=mask, score=score), target
        )

    return build


def test_launch_carries_parameters_on_the_current_stream(build, driver):
    q, k, v = qkv()
    out, lse = build()(q, k, v, scale=0.25, return_lse=True)
    (launch,) = driver.launches
    bound = unpack(launch.params)
    assert (launch.name, launch.grid, launch.threads, launch.stream) == ("probe", (2, 1, 1), 384, 7)
    assert [bound.q, bound.k, bound.v, bound.out, bound.lse] == [x.ctypes.data for x in (q, k, v, out, lse)]
    assert (bound.scale, bound.sm_count, bound.l2_bytes) == (0.25, SM_COUNT, L2_BYTES)
    expected = (k.ctypes.data, 1, 3, 0, 64, 7, 2, 2, 256, 128, 7 * 256, 64, 128, 1, 1, 0)
    assert struct.unpack("16Q", bound.k_map) == expected
    assert "synchronize" not in [event[0] for event in driver.events]


def test_module_loads_once_and_outside_any_capture(build, driver):
    kernel, arrays = build(), qkv()
    for scale in (1.0, 2.0, 1.0):
        kernel(*arrays, scale=scale)
    assert [event[2:] for event in driver.events if event[0] == "load"] == [(0, RELAXED_MODE)]
    assert [unpack(launch.params).scale for launch in driver.launches] == [1.0, 2.0, 1.0]


def test_same_shapes_at_new_addresses_are_rebound(build, driver):
    kernel, first, second = build(), qkv(), qkv()
    for arrays in (first, second, first):
        kernel(*arrays)
        bound = unpack(driver.launches[-1].params)
        assert bound.k == arrays[1].ctypes.data == struct.unpack("16Q", bound.k_map)[0]


def test_second_gpu_gets_its_own_context_and_the_callers_is_restored(build, driver):
    kernel = build()
    driver.thread.contexts.append(100)
    kernel(*qkv(gpu=1))
    kernel(*qkv(gpu=0))
    assert driver.thread.contexts.pop() == 100
    assert [launch.device for launch in driver.launches] == [1, 0]


def test_threads_share_no_workspace(build, driver):
    kernel, arrays = build(workspace_bytes="1024"), qkv()
    threads = [threading.Thread(target=kernel, args=arrays) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({unpack(launch.params).workspace for launch in driver.launches}) == 4


def test_given_stream_owns_the_allocations(build, driver, framework):
    build(workspace_bytes="1024")(*qkv(), stream=0xABCDEF012345)
    assert driver.events[-1] == ("launch", 0xABCDEF012345)
    assert [stream for _, stream in framework.allocations] == [0xABCDEF012345] * 2
    assert unpack(driver.launches[0].params).workspace % 256 == 0


def test_cuda_python_stream_is_accepted(build, driver):
    from cuda.bindings.driver import CUstream

    build()(*qkv(), stream=CUstream(48))
    assert driver.launches[0].stream == 48


@pytest.mark.parametrize("earlier", [[], ["0"], ["1", "0"]])
def test_a_launch_overlaps_only_the_one_just_before_it_in_the_plan(build, driver, earlier):
    build(overlaps=True, earlier=earlier)(*qkv())
    assert not driver.launches[-1].overlaps


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize(("cluster", "overlaps"), [(2, False), (1, True), (2, True), (1, False)])
def test_launch_attributes(build, driver, cluster, overlaps, capturing):
    kernel, driver.capturing = build(cluster=cluster, overlaps=overlaps, earlier=["1"]), capturing
    for stream in (7, 0, 7):
        kernel(*qkv(), stream=stream)
        launch = driver.launches[-1]
        assert (launch.cluster, launch.overlaps) == ((2, 1, 1) if cluster == 2 else None, overlaps)
        assert (launch.grid, launch.stream, unpack(launch.params).batch) == ((2 * cluster, 1, 1), stream, 2)


def test_driver_is_asked_once_how_many_clusters_fit(build, driver):
    kernel = build(cluster=2)
    for batch in (70, 80):
        kernel(*qkv(batch=batch))
        assert driver.launches[-1].grid == (CLUSTERED_SMS, 1, 1)
    assert [event for event in driver.events if event[0] == "occupancy"] == [("occupancy", RELAXED_MODE)]


def test_framework_without_streams_waits(build, driver, framework):
    framework.synchronous, framework.stream = True, 0
    build()(*qkv())
    assert driver.events[-2:] == [("launch", 0), ("synchronize", 0)]


def test_host_scalar_reaches_the_device_at_every_call(build, driver):
    factor = np.array(2.0)
    kernel, arrays = build(score=lambda s, b, h, q, kv: s * attnc.table(factor)), qkv()
    for value in (2.0, 0.1):
        factor[()] = value
        kernel(*arrays)
        address = unpack(driver.launches[-1].params).table0
        assert address != factor.ctypes.data and ctypes.c_double.from_address(address).value == value


def test_wrong_gpu_is_refused_but_can_encode_maps(build, driver):
    kernel, arrays = build("sm_100a"), qkv()
    with pytest.raises(attnc.Error, match=r"for sm_100a.*Fake GPU of compute capability 9\.0"):
        kernel(*arrays)
    (packed,) = kernel._rehearse(*arrays)
    assert struct.unpack("16Q", packed.parameters[-1])[0] == arrays[1].ctypes.data
    assert not driver.launches


def test_one_call_form_takes_its_target_from_the_gpu(driver, monkeypatch):
    targets = []
    monkeypatch.setattr(
        cache, "load_or_compile", lambda _, t, __: targets.append(t.name) or probe_plan.compiled()
    )
    attnc.attention(*qkv())
    attnc.attention(*qkv(gpu=3))
    assert targets == ["sm_90a", "sm_80"]
    with pytest.raises(attnc.Error, match=r"capability 7\.5"):
        attnc.attention(*qkv(gpu=2))


def test_later_gpu_loads_ptx_in_place_of_the_cubin(build, driver, request):
    kernel = build("sm_80")
    kernel(*qkv(gpu=3))
    kernel(*qkv(gpu=0))
    loads = [event[1:3] for event in driver.events if event[0] == "load"]
    assert loads == [(request.node.name.encode(), 3), (b"ptx", 0)]


def test_gpu_with_too_little_shared_memory_is_refused(build, driver):
    with pytest.raises(attnc.Error, match=r"needs 200000 bytes of shared memory.*8\.6.*101376"):
        build("sm_80")(*qkv(gpu=4))
    assert not driver.launches


@pytest.mark.parametrize("is_more_than_an_address", [False, True])
def test_a_map_is_moved_as_the_driver_would_move_it(build, driver, is_more_than_an_address):
    kernel, (q, k, v), (other_q, other_k, _) = build(), qkv(), qkv()
    driver.maps_note_alignment, maps = is_more_than_an_address, []
    for arrays in ((q, k, v), (q, k, v), (other_q, k, v), (other_q, other_k, v)):
        events = len(driver.events)
        out = kernel(*arrays)
        bound = unpack(driver.launches[-1].params)
        assert [bound.q, bound.k, bound.v, bound.out] == [x.ctypes.data for x in (*arrays, out)]
        maps.append(struct.unpack("16Q", bound.k_map))
    address = other_k.ctypes.data
    assert maps[:3] == [maps[0]] * 3
    assert maps[3] == (address, *maps[0][1:15], address % 128 * is_more_than_an_address)
    assert driver.events[events:-1] == [("move", address)] * is_more_than_an_address


@pytest.mark.parametrize(
    ("formula", "right", "encodings"),
    [
        ("(lse or 16 + k + 2 * k_size3)", lambda k: k + 144, 1),
        ("k + 16 if q else 0", lambda k: k + 16, 1),
        ("k // 4096 * 4096", lambda k: k // 4096 * 4096, 3),
        ("k - 16", lambda k: k - 16, 3),
        ("k if k == q else k + 32", lambda k: k + 32, 3),
    ],
)
def test_any_formula_of_an_address_follows_it(build, driver, monkeypatch, formula, right, encodings):
    monkeypatch.setattr(probe_plan, "K_MAP", replace(probe_plan.K_MAP, address=formula))
    kernel, calls = build(), [qkv(keys=70) for _ in range(3)]
    for q, k, v in calls:
        kernel(q, k, v)
        assert struct.unpack("16Q", unpack(driver.launches[-1].params).k_map)[0] == right(k.ctypes.data)
    assert [event[0] for event in driver.events].count("encode") == encodings


def test_a_word_with_its_top_bit_set_is_filled_in(build, driver):
    factor = np.array(-0.1, np.float32)
    build(score=lambda s, b, h, q, kv: s * attnc.table(factor))(*qkv())
    assert ("fill", int(factor.view(np.uint32)), 1, 7) in driver.events


def test_threads_launch_their_own_addresses(build, driver):
    kernel, calls = build(), {stream: [qkv(), qkv()] for stream in (11, 12, 13, 14)}

    def run(stream):
        for turn in range(20):
            kernel(*calls[stream][turn % 2], stream=stream)

    threads = [threading.Thread(target=run, args=[stream]) for stream in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for stream, arrays in calls.items():
        bounds = [unpack(launch.params) for launch in driver.launches if launch.stream == stream]
        seen = [(bound.q, struct.unpack("16Q", bound.k_map)[0]) for bound in bounds]
        assert seen == [(q.ctypes.data, k.ctypes.data) for q, k, _ in arrays] * 10


def test_merge_runs_on_the_given_stream(driver, monkeypatch):
    monkeypatch.setattr(cache, "load_or_compile_merge", lambda *inputs: probe_plan.compiled())
    for _ in range(2):
        outs, lses = (
            to_gpu(probe_plan.normal(3, 2, 5, 4, 64), 1),
            to_gpu(np.zeros((3, 2, 4, 5), np.float32), 1),
        )
        arrays = (outs, lses, *attnc.merge(outs, lses, stream=48))
        launch = driver.launches[-1]
        bound = unpack(launch.params)
        assert [bound.parts, bound.part_lses, bound.out, bound.lse] == [x.ctypes.data for x in arrays]
        assert (launch.device, launch.stream) == (1, 48)


def test_arrays_on_two_devices_are_refused(build):
    q, k, v = qkv()
    with pytest.raises(attnc.Error, match="v is on cuda:1 and q is on cuda:0"):
        build()(q, k, to_gpu(v, 1))
    with pytest.raises(attnc.Error, match="kv_lens is on the host"):
        build()(q, k, v, kv_lens=[1, 2])


def test_check_reads_lengths_back_except_during_capture(build, driver, monkeypatch):
    kernel, lengths = build(), to_gpu([7, 8])
    kernel(*qkv(), kv_lens=lengths)
    monkeypatch.setenv("ATTNC_CHECK", "1")
    with pytest.raises(attnc.Error, match=r"kv_lens\[1\] is 8"):
        kernel(*qkv(), kv_lens=lengths)
    driver.capturing = True
    kernel(*qkv(), kv_lens=lengths)
    assert len(driver.launches) == 2


def test_driver_failure_is_named(build, driver):
    driver.launch_result = 701
    with pytest.raises(attnc.Error, match="LAUNCH_OUT_OF_RESOURCES while launching probe"):
        build()(*qkv())


def warmed(kernel, monkeypatch, arguments=dict):
    """Call until the short path serves, and return a list that grows when a later call takes the long one."""
    for _ in range(2):
        kernel(*qkv(), **arguments())
    executor, long_calls = kernel._executor, []
    run_in_full = executor._run_in_full
    monkeypatch.setattr(executor, "_run_in_full", lambda *call: long_calls.append(1) or run_in_full(*call))
    return long_calls


@pytest.mark.parametrize(
    "arguments",
    [
        dict,
        lambda: {"return_lse": True, "scale": 0.5, "stream": 7},
        lambda: {"kv_lens": to_gpu([3, 4]), "q_offset": to_gpu([1, 2])},
        lambda: {"out": qkv()[0], "workspace": to_gpu(np.zeros(2000, np.uint8))[3:]},
    ],
)
def test_a_repeated_call_launches_what_a_first_call_would(build, driver, framework, monkeypatch, arguments):
    kernel, fresh = (build(workspace_bytes="1024") for _ in range(2))
    long_calls, arrays, given = warmed(kernel, monkeypatch, arguments), qkv(), arguments()
    framework.stream, given["stream"] = 9, given.get("stream") and 9
    driver.reset()
    results = kernel(*arrays, **given)
    assert not long_calls and driver.events[-1] == ("launch", 9)
    out, *lse = results if "return_lse" in given else (results,)
    assert out is given.get("out", out) and out.shape == arrays[0].shape
    fresh(*arrays, **given)
    repeated, first = (vars(unpack(launch.params)) for launch in driver.launches)
    assert [repeated["out"], repeated["lse"]] == [out.ctypes.data, lse[0].ctypes.data if lse else 0]
    assert repeated["workspace"] % 256 == 0
    allocated = {"out", "lse", "workspace"} - given.keys()
    assert {name for name in first if first[name] != repeated[name]} <= allocated


def test_a_repeated_call_notices_what_changed(build, driver, framework, monkeypatch):
    kernel, (q, k, v) = build(), qkv()
    long_calls = warmed(kernel, monkeypatch)
    kernel(q, to_gpu(np.repeat(k, 2, 1))[:, ::2], v)
    assert unpack(driver.launches[-1].params).k_stride1 == 256
    kernel(q, k[:, :3], v[:, :3])
    assert unpack(driver.launches[-1].params).k_size1 == 3
    kernel(q, k, v, scale=3.0)
    assert unpack(driver.launches[-1].params).scale == 3.0
    kernel(q, k, v, stream=11)
    assert (driver.launches[-1].stream, framework.allocations[-1][1]) == (11, 11)
    kernel(*qkv(gpu=1))
    assert (driver.launches[-1].device, len(long_calls)) == (1, 5)
    for wrong, words in (
        (to_gpu(v, 1), "v is on cuda:1"),
        (v.view(np.float16), "v is f16"),
        ("v", "is a str"),
    ):
        with pytest.raises(attnc.Error, match=words):
            kernel(q, k, wrong)
    kernel(q, k, v)
    assert len(long_calls) == 8


def test_a_repeated_call_switches_contexts_only_if_it_must(build, driver, monkeypatch):
    kernel = build()
    long_calls = warmed(kernel, monkeypatch)
    for context in (100, 101, 100):
        driver.thread.contexts.append(context)
        kernel(*qkv())
        assert (driver.thread.contexts.pop(), driver.launches[-1].device) == (context, 0)
    assert not long_calls


def test_a_repeated_call_keeps_its_checks(build, monkeypatch):
    kernel, (q, k, v), lengths = build(), qkv(), to_gpu([7, 8])
    warmed(kernel, monkeypatch, lambda: {"out": qkv()[0], "kv_lens": lengths})
    with pytest.raises(attnc.Error, match="out is the same memory as q"):
        kernel(q, k, v, out=q, kv_lens=lengths)
    monkeypatch.setenv("ATTNC_CHECK", "1")
    with pytest.raises(attnc.Error, match=r"q_lens\[0\] is 7"):
        kernel(q, k, v, out=qkv()[0], q_lens=lengths)
    with pytest.raises(attnc.Error, match=r"kv_lens\[1\] is 8"):
        kernel(q, k, v, out=qkv()[0], kv_lens=lengths)


def test_a_repeated_call_recovers_from_a_failure_and_keeps_no_array(build, driver, monkeypatch):
    kernel, first = build(), qkv()
    for _ in range(3):
        kernel(*first)
    alive = weakref.ref(first[0])
    del first
    long_calls, driver.launch_result = warmed(kernel, monkeypatch), 701
    with pytest.raises(attnc.Error, match="LAUNCH_OUT_OF_RESOURCES"):
        kernel(*qkv())
    driver.launch_result = 0
    kernel(*qkv())
    assert not long_calls and alive() is None


def ragged_decode(random):
    batch, tokens, pages = random.randint(1, 9), random.choice([1, 1, 9, 300]), random.randint(1, 400)
    cache = to_gpu(np.empty((random.randint(1, 5), 16, 2, 64), probe_plan.normal(1).dtype))
    q = to_gpu(np.empty((batch * tokens, 5, 64), cache.dtype))[:, :4]
    lengths = {"cu_seqlens_q": (batch + 1,), "kv_lens": (batch,), "page_table": (batch, pages)}
    arguments = {name: to_gpu(np.zeros(shape, np.int32)) for name, shape in lengths.items()}
    return (q, cache, cache), arguments | {"max_q_len": tokens, "return_lse": True}


def dense_prefill(random):
    sizes = {"batch": random.randint(1, 3), "tokens": random.choice([0, 1, 2, 70, 300])}
    numbers = {"scale": random.choice([0.1, 0.2, 0.3]), "q_offset": random.randint(-5, 5)}
    return qkv(**sizes, keys=random.choice([0, 1, 30, 31, 700])), numbers


@pytest.mark.parametrize("plan", ["probe", pytest.param("real", marks=pytest.mark.slow)])
@pytest.mark.parametrize("draw", [dense_prefill, ragged_decode])
def test_a_call_of_new_sizes_launches_what_a_first_call_would(driver, framework, monkeypatch, draw, plan):
    if plan == "probe":
        compiled = probe_plan.compiled(workspace_bytes="256 * max(q_size1 - 1, 0)", earlier=["k_size1 > 1"])
        monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: compiled)
    launched, launcher, memory = [], Gpu.launcher, np.empty(1 << 30, np.uint8)

    def recording(gpu, function, packed):
        grid = launcher(gpu, function, packed)[1]
        return lambda stream: launched.append((packed.overlaps, list(grid), packed.parameters)), grid

    def at_one_address(like, shape, dtype):
        start = -memory.ctypes.data % 256 + len(shape) * 4096
        array = np.ndarray(shape, frameworks.numpy_dtype(dtype), memory, start)
        return to_gpu(array), memory.ctypes.data + start

    monkeypatch.setattr(Gpu, "launcher", recording)
    monkeypatch.setattr(framework, "empty", at_one_address)
    paged = {"ragged": True, "page_size": 16} if draw is ragged_decode else {}
    spec = attnc.Attention(q_heads=4, kv_heads=2, head_dim=64, mask=attnc.masks.causal(), **paged)
    kernel, fresh, random = attnc.compile(spec, "sm_90a"), attnc.compile(spec, "sm_90a"), Random(0)
    monkeypatch.setattr(fresh._executor, "_learn", lambda *call: None)
    long_calls, run_in_full = [], kernel._executor._run_in_full
    monkeypatch.setattr(kernel._executor, "_run_in_full", lambda *x: long_calls.append(1) or run_in_full(*x))
    for _ in range(150):
        arrays, arguments = draw(random)
        seen = []
        for each in (kernel, kernel, fresh):
            results = each(*arrays, **arguments)
            results = results if isinstance(results, tuple) else [results]
            seen.append(([result.shape for result in results], launched[:]))
            launched.clear()
        assert seen[0] == seen[1] == seen[2]
        if 0 in arrays[0].shape + arrays[1].shape:
            del long_calls[-2:]  # empty arrays have no short path
    assert len(long_calls) < 30


def test_a_call_of_new_sizes_keeps_its_checks(build, driver):
    kernel = build()
    for keys in range(3, 9):
        q, k, v = qkv(keys=keys, tokens=keys)
        kernel(q, k, v, q_offset=keys, max_q_len=keys)
    assert len(kernel._executor._prepared) == 3
    for arrays, numbers, words in (
        ((q, k, v[:, :5]), (8, 8), r"v is bf16\[2, 5, 2, 64\]"),
        ((q[:1], k, v), (8, 8), r"k is bf16\[2, 8, 2, 64\]"),
        ((q, k.view(np.float16), v), (8, 8), "k is f16"),
        ((q, k, v), (2**31 - 3, 8), "overflow 32 bits"),
        ((q, k, v), (8, 7), "max_q_len is 7, and q has 8 tokens"),
        ((q, k, v), (8, 0), "max_q_len is 0"),
    ):
        with pytest.raises(attnc.Error, match=words):
            kernel(*arrays, q_offset=numbers[0], max_q_len=numbers[1])
    kernel(q, k, v, kv_offset=8, max_q_len=8)
    bound = unpack(driver.launches[-1].params)
    assert (bound.q_offset, bound.kv_offset, len(driver.launches)) == (0, 8, 7)


@pytest.mark.slow  # for the time that importing PyTorch takes
def test_the_short_routes_of_drop_ins_launch_what_their_long_ones_do(driver, monkeypatch):
    torch = pytest.importorskip("torch")
    from attnc.torch import _direct, flash_attn_with_kvcache, scaled_dot_product_attention

    class Elsewhere(frameworks.PyTorch):
        def describe(self, array):
            address, layout = super().describe(array)
            return address, layout._replace(device=0)

    monkeypatch.setitem(frameworks.FRAMEWORKS, torch.Tensor, Elsewhere())
    monkeypatch.setattr(frameworks.FRAMEWORKS[torch.Tensor], "current_stream", lambda device: 7)
    monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: probe_plan.compiled())
    monkeypatch.setattr(cache, "load_or_compile_append", lambda *inputs: probe_plan.compiled(earlier=["1"]))

    def launched(heads, keys):
        q, k, v = (torch.empty(2, n, h, 64).half() for n, h in ((1, heads), (keys, 2), (keys, 2)))
        driver.reset()
        scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, scale=0.5)
        cos, new = torch.empty(keys, 8), torch.empty(2, 2, 1, 2, 64).half()
        flash_attn_with_kvcache(q, k, v, *new, cos, cos.clone(), torch.zeros(2).int(), causal=True)
        bounds = [vars(unpack(launch.params)) for launch in driver.launches]
        addresses = {*probe_plan.RANKS, "k_map"}
        return [{name: bool(x) if name in addresses else x for name, x in each.items()} for each in bounds]

    shapes = [(4, 9)] * 3 + [(4, keys) for keys in range(10, 16)] + [(8, 15), (4, 15), (4, 16)]
    short = [launched(*shape) for shape in shapes]
    assert all(kernel._executor._resizing for kernel in _direct._kernels.values()) and _direct._appends
    monkeypatch.setattr(_direct, "is_plain", lambda *tensors: False)
    for ours, shape in zip(short, shapes):
        for found, wanted in zip(ours, launched(*shape), strict=True):
            # An axis of one entry may have any stride.
            differing = {name for name in wanted if found[name] != wanted[name]}
            assert differing <= {"out_stride1", "out_strides"}
