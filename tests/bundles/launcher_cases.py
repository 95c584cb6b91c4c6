"""The C launcher against Python, both on the same fake libcuda. test_launcher.py runs this file."""

import ctypes
import os
import random
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc.commands.cli import main
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.dtypes import dtype_name
from attnc.kernels.latent import FORMATS
from attnc.lang import where
from attnc.runtime.plan import Launch, Plan, Scalar

from ..support.backends import Simulator, assert_right
from . import c_programs, second_format
from .c_backward import BackwardFromC
from .c_interface import (
    BAD_ARGUMENT,
    DRIVER_ERROR,
    FIRST_RELEASES_SIZE,
    GHOSTS,
    WRONG_GPU,
    Call,
    Ghost,
    Launcher,
    Refused,
    c_call,
    c_gradients,
)
from .fake_gpu import MAP, NUMBERS, FakeGpus, Fill, Launched
from .probes import build_probes, probe
from .random_calls import Drawer, random_call

SEED = os.environ.get("ATTNC_TEST_SEED", "0")
WORKSPACE, STREAM = (1 << 46) + 8, 1234
SMALL = {"q_heads": 4, "kv_heads": 2, "head_dim": 64}
ODD_NAME = '"\\ */ ??/\n%s%n größe'

bias = attnc.table(name=ODD_NAME, dtype="f16", ndim=3)
limit = attnc.table(name="limit", dtype="i64", ndim=0)
ids = attnc.table(name="ids", dtype="u8", ndim=1)
TABLES = {
    "mask": lambda b, h, q, k: (k < limit + ids.shape[0]) & (ids[k] != 0),
    "score": lambda s, b, h, q, k: s + bias[h, q, k],
}


def keys_as_values(q, k, v, at):
    return where(at.visible, q @ k.T, 0.0) @ k


SPECS = {
    "dense": attnc.Attention(**SMALL, v_head_dim=32, sinks=True, **TABLES),
    "ragged": attnc.Attention(**SMALL, ragged=True, dtype="f32"),
    "paged_fp8": attnc.Attention(**SMALL, page_size=16, max_q_len=40, dtype="e4m3", out_dtype="f16"),
    "ragged_pages": attnc.Attention(
        q_heads=1, kv_heads=1, ragged=True, max_q_len=100, page_size=1, kv_dtype="e4m3"
    ),
    "nvfp4": attnc.Attention(**SMALL, ragged=True, cache="nvfp4", out_dtype="e4m3"),
    "nvfp4_vllm": attnc.Attention(**SMALL, page_size=4, max_q_len=4, cache="nvfp4_vllm"),
    "e5m2": attnc.Attention(**SMALL, max_q_len=4, kv_dtype="e5m2"),
    "invariant": attnc.Attention(**SMALL, batch_invariant=True, max_q_len=4),
    "dropout": attnc.Attention(**SMALL, dropout=True, batch_invariant=True, max_q_len=4),
    "no_softmax": attnc.Attention(**SMALL, program=keys_as_values),
    "blocks": attnc.Attention(**SMALL, block_size=(16, 64)),
    "mla_lists": attnc.MLADecode(heads=16, cache="fp8_flashmla_v4", indices="slots", extra_page_size=2),
    "mla_ragged": attnc.MLADecode(heads=16, ragged=True, max_q_len=None, page_size=1, sinks=True, **TABLES),
    **{f"mla_{name}": attnc.MLADecode(heads=16, cache=name, max_q_len=4) for name in FORMATS},
}
# Like others, in their binding.
ALIKE = (
    "blocks",
    "mla_lists",
    "e5m2",
    "mla_f16",
    "mla_bf16",
    "mla_fp8",
    "mla_fp8_block32",
    "mla_fp8_block64",
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return FakeGpus(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def gpus(library):
    library.simulates, library.launch_result = False, 0
    library.variable("lone_sms").value = 0
    library.make_current(None)
    library.events()
    return library


def opened(gpus, folder, gpu="H100"):
    """Return a bundle in Python and in C. Later calls come from a thread with no context."""
    kernel, launcher = attnc.load(folder), Launcher(folder, folder.parent / f"{folder.name}-{gpu}.so")
    gpus.learn(kernel)
    gpus.make_current(gpu)
    handle = launcher.open()
    gpus.make_current(None)
    return SimpleNamespace(gpus=gpus, kernel=kernel, launcher=launcher, handle=handle, device=NUMBERS[gpu])


def probed(gpus, folder, spec, gpu="H100", targets=("sm_90a",), plan=None):
    build_probes(folder, {"kernel": spec}, targets, plan)
    return opened(gpus, folder / "kernel", gpu)


def from_c(both, arguments):
    call = c_call(arguments)
    size = both.launcher.workspace_bytes(both.handle, call)
    both.launcher.launch(both.handle, call, WORKSPACE, size, STREAM)
    assert both.gpus.context is None
    return size, both.gpus.events()


def compare(both, arguments):
    """Return the launches, which must be the same from both."""
    size, events = from_c(both, arguments)
    fills = [event for event in events if isinstance(event, Fill)]
    assert all(WORKSPACE <= fill.address <= WORKSPACE + size - 4 * fill.count for fill in fills)
    lse = arguments.get("lse")
    GHOSTS.addresses = {"u8": WORKSPACE, "f32": lse and lse.address, "i32": fills and fills[0].address}
    python = {name: value for name, value in arguments.items() if name != "lse"}
    both.kernel(**python, return_lse=lse is not None, stream=STREAM)
    expected = both.gpus.events()

    launches = events[len(fills) :]
    assert launches == [event for event in expected if isinstance(event, Launched)]
    expected_fills = [event for event in expected if isinstance(event, Fill)]
    assert _words(expected_fills) <= _words(fills)
    assert len({fill.address // 8 for fill in expected_fills}) == len(fills)
    leading = [
        python.pop(name) for name in ("q", "kv_cache", "page_table", "kv_lens") if "kv_cache" in arguments
    ]
    scratch = both.kernel.workspace_bytes(*leading, **python, return_lse=lse is not None)
    assert scratch <= size <= max(scratch, 256) + 8 * len(fills)
    return launches


def _words(fills):
    return {(fill.address + 4 * i, fill.word, fill.stream) for fill in fills for i in range(fill.count)}


def compare_many(both, count, name=""):
    draws = random.Random(f"{SEED} {name}")
    calls = (random_call(draws, both.kernel, both.device) for _ in range(count))
    return [launch for call in calls for launch in compare(both, call)]


@pytest.fixture(scope="module")
def kinds(library, tmp_path_factory):
    class OnFirstUse(dict):
        def __missing__(self, name):
            return self.setdefault(name, probed(library, tmp_path_factory.mktemp(name), SPECS[name]))

    return OnFirstUse()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ALIKE)) for n in SPECS])
def test_every_name_is_bound_as_in_python(gpus, kinds, name):
    launches = compare_many(kinds[name], 100, name)
    assert Counter(launch.function for launch in launches)["probe"] > 70
    assert len({launch.entry for launch in launches}) > 1


@pytest.mark.parametrize(
    "gpu, target, is_ptx",
    [
        ("B200", "sm_100a", False),
        ("H100", "sm_90a", False),
        ("A100", "sm_80", False),
        ("A10", "sm_80", True),
        ("B300", "sm_103a", False),
        ("RTX 5090", "sm_120a", False),
    ],
)
def test_each_gpu_gets_its_target(gpus, tmp_path, gpu, target, is_ptx):
    both = probed(gpus, tmp_path, SPECS["invariant"], gpu, {"sm_80", "sm_100a", "sm_90a", target})
    launches = compare_many(both, 10)
    assert {(launch.entry.split()[0], launch.is_ptx) for launch in launches} == {(target, is_ptx)}
    modes = {MAP.unpack(data)[1] for launch in launches for data in launch.parameters if len(data) == 128}
    assert modes == {2**64 - 1 - target.startswith("sm_1") * 2**21}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    return folder, c_programs.build_example(folder, "sm_90a")


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_compiled_plans_are_packed_as_in_python(gpus, example, name):
    both = opened(gpus, example[0] / "kernels" / name)
    launches = compare_many(both, 300, name)
    assert len({launch.entry for launch in launches}) == len(
        {entry.cubin for entry in both.kernel.entries.values()}
    )


def test_second_call_with_one_layout_moves_the_tensor_maps(gpus, example):
    both = opened(gpus, example[0] / "kernels" / "prefill")
    for start in (1 << 40, 3 << 40):
        arrays = {
            name: Ghost("bf16", (2, 200, heads, 64), start + (number << 30))
            for number, (name, heads) in enumerate({"q": 8, "k": 2, "v": 2, "out": 8}.items())
        }
        (launch,) = compare(both, arrays)
        mapped = {MAP.unpack(data)[0] for data in launch.parameters if len(data) == 128}
        assert len(mapped) >= 3 and all(abs(address - start) < 1 << 39 for address in mapped)


@pytest.mark.slow
@pytest.mark.parametrize("gpu, target", [("B200", "sm_100a"), ("H100", "sm_90a"), ("A100", "sm_80")])
@pytest.mark.parametrize(
    "spec",
    [
        attnc.Attention(q_heads=4, kv_heads=1, head_dim=256, batch_invariant=True),
        attnc.Attention(**SMALL, ragged=True, batch_invariant=True, mask=attnc.masks.document(ids)),
        attnc.MLADecode(heads=128, cache="fp8_flashmla", batch_invariant=True),
        attnc.MLADecode(heads=16, cache="fp8_block128", ragged=True, max_q_len=2, batch_invariant=True),
    ],
    ids=["deep", "documents", "mla_rows", "mla_blocks"],
)
def test_other_families_are_packed_as_in_python(gpus, tmp_path, spec, gpu, target):
    if target == "sm_80" and (spec.head_dim or 576) > 64:
        pytest.skip("sm_80 is not for deep heads")
    attnc.compile(spec, target).save(tmp_path / "kernel")
    assert len(compare_many(opened(gpus, tmp_path / "kernel", gpu), 100)) > 70


def test_example_compiles_with_both_bundles_and_launches(example):
    folder, command = example
    c_programs.run(*command, "-o", folder / "attention")
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "stub")}
    done = subprocess.run([folder / "attention"], env=environment, capture_output=True, text=True)
    # The stub runs no kernel, and the example notices.
    assert (done.returncode, done.stderr) == (1, "") and "inf in prefill, inf in split" in done.stdout


@pytest.mark.slow
def test_example_gives_the_bits_of_python_on_a_simulated_gpu(gpus, example):
    folder, command = example
    c_programs.run(*command, "-shared", "-fPIC", "-Dmain=example", "-o", folder / "attention.so")
    for name in ("prefill", "decode"):
        gpus.learn(attnc.load(folder / "kernels" / name))
    gpus.simulates = True
    gpus.variable("first_gpu").value = NUMBERS["small H100"]
    status = ctypes.CDLL(str(folder / "attention.so")).example(2, (ctypes.c_char_p * 2)(b"", bytes(folder)))
    gpus.variable("first_gpu").value = 0
    functions = [event.function for event in gpus.events() if isinstance(event, Launched)]
    assert status == 0 and len(functions) >= 3
    for _, kernel, arguments, out in c_programs.example_calls(folder):
        assert kernel(**arguments).tobytes() == out.tobytes()


def test_a_program_reads_its_own_array_and_writes_two_outputs(gpus, tmp_path):
    attnc.load(second_format.unpack(tmp_path)).save(tmp_path / "current")  # under today's launcher
    both, (arguments, expected) = opened(gpus, tmp_path / "current", "small H100"), second_format.call()
    outs = np.full_like(arguments["q"], np.nan), np.full((2, 2, 4, 1), np.nan, np.float32)

    def mapped(array):
        gpus.allocations[array.ctypes.data] = array.nbytes
        return Ghost(dtype_name(array.dtype), array.shape, array.ctypes.data)

    gpus.simulates, given = True, c_programs.moved(arguments, mapped)
    with pytest.raises(Refused, match='array "out1"'):
        from_c(both, given | {"out": mapped(outs[0])})
    call = c_call(given | {"out": tuple(map(mapped, outs))})
    workspace = np.full(both.launcher.workspace_bytes(both.handle, call), 255, np.uint8)
    both.launcher.launch(both.handle, call, mapped(workspace).address, workspace.nbytes)
    gpus.allocations.clear()
    assert gpus.events()
    for right, out in zip(expected, outs):
        assert_right(right, out)


def gradients_from_c(gpus, folder, arguments, **options):
    """Return the launches too."""
    both, backend = opened(gpus, folder, "small H100"), Simulator("sm_90a")
    from_c = BackwardFromC(backend, both.kernel, both.launcher, both.handle, gpus.allocations.__setitem__)
    gpus.simulates = True
    try:
        return backend.check_gradients(arguments, from_c, **options), gpus.events()
    finally:
        gpus.allocations.clear()


@pytest.mark.slow
def test_backward_pass_through_lists_of_tokens(gpus, tmp_path):
    shared = {"heads": 16, "page_size": 4, "indices": "slots", "extra_page_size": 5}
    spec = attnc.MLADecode(**shared, head_dim=32, v_head_dim=16, backward=True)
    attnc.compile(spec, "sm_90a").save(tmp_path / "listed")
    scenario = LatentScenario((1, 1), (14, 9), **shared, depth=32, v_depth=16, listed=20)
    found, _ = gradients_from_c(gpus, tmp_path / "listed", scenario.arguments())
    assert set(found) == {"q", "kv_cache", "extra_kv_cache"}


def test_backward_pass_of_two_outputs_and_a_table(gpus, tmp_path):
    attnc.load(second_format.unpack(tmp_path)).save(tmp_path / "current")
    found, _ = gradients_from_c(gpus, tmp_path / "current", second_format.scenario(), through_lse=True)
    assert set(found) == {"q", "k", "v", "gates"}


@pytest.mark.slow
def test_fused_backward_pass_with_sinks(gpus, tmp_path):
    arguments = c_programs.save_trainer(tmp_path / "kernel", "sm_90a")
    _, events = gradients_from_c(gpus, tmp_path / "kernel", arguments)
    assert {event.entry for event in events if isinstance(event, Launched)} == {"sm_90a backward+fused"}
    assert "cp.reduce.async.bulk" in attnc.load(tmp_path / "kernel").backward_entries["backward+fused"].ptx


def backward_call(draws, both):
    """Return a forward call with its results, and the gradients."""
    call, draw = random_call(draws, both.kernel), Drawer(draws, 0, first=100)
    *tokens, heads, _ = call["q"].shape
    call["lse"] = draw.array("f32", *tokens[:-1], heads, tokens[-1])
    gradients = {"d_out": draw.array(call["out"].dtype, *call["out"].shape, tiled=True)}
    gradients["d_lse"] = draw.array("f32", *call["lse"].shape) if draw.maybe() else None

    def like(array):
        return array and draw.array(array.dtype, *array.shape, tiled=True, dense=True)

    gradients |= {f"d_{name}": like(call[name]) for name in ("q", "k", "v", "sinks")}
    return call, gradients | {"d_tables": {ODD_NAME: like(call["tables"][ODD_NAME])}}


@pytest.fixture(scope="module")
def trainer(library, tmp_path_factory):
    spec = attnc.Attention(**SMALL, ragged=True, sinks=True, dropout=True, backward=True, **TABLES)
    return probed(library, tmp_path_factory.mktemp("trainer"), spec)


def test_backward_call_is_bound_as_in_python(gpus, trainer):
    draws, entries = random.Random(SEED), set()
    for _ in range(150):
        call, gradients = backward_call(draws, trainer)
        if 0 in call["q"].shape and (0 in call["k"].shape or not call["v"]):
            continue  # no array can lend its address to a tensor map, and no real plan then has one
        structs = c_call(call), c_gradients(**gradients)
        size = trainer.launcher.backward_workspace_bytes(trainer.handle, *structs)
        trainer.launcher.backward(trainer.handle, *structs, WORKSPACE, size, STREAM)
        events = gpus.events()

        fills = [event for event in events if isinstance(event, Fill)]
        written = [
            *(gradients[f"d_{name}"] for name in ("q", "k", "v", "sinks")),
            *gradients["d_tables"].values(),
        ]
        GHOSTS.addresses = {"u8": WORKSPACE, "i32": fills and fills[0].address}
        GHOSTS.addresses["in turn"] = (array.address for array in written)
        leading = [gradients["d_out"], *map(call.pop, ("q", "k", "v", "out", "lse")), gradients["d_lse"]]
        trainer.kernel.backward(*leading, **call, stream=STREAM)
        assert events[len(fills) :] == [event for event in gpus.events() if isinstance(event, Launched)]
        assert 0 <= size - trainer.kernel.backward_workspace_bytes(*leading, **call) <= 256 + 8 * len(fills)
        entries |= {event.entry for event in events[len(fills) :]}
    assert len(entries) > 1


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda call, own: own.pop("d_out"), "d_out is not given"),
        (lambda call, own: own.pop("d_k"), "d_k is not given"),
        (lambda call, own: call.pop("lse"), "lse is not given"),
        (lambda call, own: own.update(d_q=call["q"]), "d_q is the same memory as q"),
        (
            lambda call, own: own.update(d_sinks=ghost("f32", 5)),
            r"d_sinks is f32\[5\]; this kernel takes f32\[4\]",
        ),
        (lambda call, own: own.update(d_tables={}), "(?s)d_table .* is not given"),
        (lambda call, own: own["d_tables"].update(ids=ghost("u8", 9)), 'no d_table "ids"'),
        (
            lambda call, own: own["d_tables"].update({ODD_NAME: ghost("f16", 4, 3, 8)}),
            r"takes f16\[4, 3, 9\]",
        ),
        (lambda call, own: own.update(d_out1=own["d_out"]), 'no d_array "d_out1"'),
    ],
)
def test_bad_backward_call_is_refused_with_its_cause(gpus, trainer, spoil, message):
    places = iter(range(1 << 40, 1 << 46, 1 << 40))

    def fresh(dtype, *shape):
        return Ghost(dtype, shape, next(places))

    shapes = {"q": (3, 4, 64), "k": (3, 2, 64), "v": (3, 2, 64), "out": (3, 4, 64)}
    call = {name: fresh("bf16", *shape) for name, shape in shapes.items()} | {"sinks": fresh("f32", 4)}
    own = {f"d_{name}": fresh(array.dtype, *array.shape) for name, array in call.items()}
    own["d_tables"] = {ODD_NAME: fresh("f16", 4, 3, 9)}
    tables = {ODD_NAME: fresh("f16", 4, 3, 9), "limit": fresh("i64"), "ids": fresh("u8", 9)}
    call |= {"lse": fresh("f32", 4, 3), "cu_seqlens_q": fresh("i32", 2), "tables": tables}
    trainer.launcher.backward(trainer.handle, c_call(call), c_gradients(**own))
    assert gpus.events()
    with pytest.raises(Refused, match="gradients is NULL"):
        trainer.launcher.backward(trainer.handle, c_call(call), None)
    spoil(call, own)
    with pytest.raises(Refused, match=message) as refusal:
        trainer.launcher.backward(trainer.handle, c_call(call), c_gradients(**own))
    assert refusal.value.status == BAD_ARGUMENT and gpus.events() == []


def test_run_command_uses_a_gpu(gpus, example, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ATTNC_CHECK", "")
    monkeypatch.delenv("ATTNC_CHECK")
    bundle, draws = example[0] / "kernels" / "decode", np.random.default_rng(0)
    arrays = {name: draws.standard_normal((3, 16, 2, 64), "f4") for name in "kv"}
    arrays |= {"q": draws.standard_normal((1, 1, 8, 64), "f4"), "tables.slopes": np.ones(8, "f4") / 9}
    np.savez(tmp_path / "in.npz", **arrays, page_table=[[2, 0]], scale=0.2)
    np.savez(tmp_path / "bad.npz", **arrays, page_table=[[3, 0]])
    gpus.learn(attnc.load(bundle))
    gpus.simulates = True

    def run(inputs, output, *options):
        return main(
            ["run", str(bundle), str(tmp_path / inputs), "-o", str(tmp_path / output), "--lse", *options]
        )

    assert run("in.npz", "gpu.npz") == 0 and "ran sm_90a on cuda:0 (Fake GPU)" in capsys.readouterr().out
    assert run("in.npz", "host.npz", "--device", "simulator") == 0
    on_gpu, on_host = np.load(tmp_path / "gpu.npz"), np.load(tmp_path / "host.npz")
    assert all(np.array_equal(on_gpu[name], on_host[name]) and on_gpu[name].any() for name in ("out", "lse"))
    assert run("bad.npz", "no.npz") == 2 and "page_table[0, 0] is 3" in capsys.readouterr().err
    assert run("in.npz", "no.npz", "--device", str(NUMBERS["B200"])) == 2
    assert "for sm_90a, and q is on cuda:1" in capsys.readouterr().err


def random_formula(draws, depth, real=False):
    if depth == 0:
        leaves = ["q_offset", "kv_offset", "batch", "q", "0", "1", "7", "True", str(2**64), str(2**31 - 1)]
        return draws.choice(["scale", "0.5", "q_offset"] if real else leaves)
    forms = [
        "{} + {}",
        "{} - {}",
        "{} * {}",
        "-{}",
        "not {}",
        "{} and {}",
        "{} or {} or {}",
        "{} if {} else {}",
    ]
    forms += [
        "min({}, {})",
        "max({}, {}, {})",
        *(f"{{}} {op} {{}}" for op in ("<", "<=", ">", ">=", "==", "!=")),
    ]
    forms += ["{} / ({} or 3)"] if real else ["{} // ({} or 3)", "{} % ({} or -3)", "cdiv({}, {} or 2)"] * 2
    forms += ["{} < {} <= {}"]
    return "(" + draws.choice(forms).format(*(random_formula(draws, depth - 1, real) for _ in range(3))) + ")"


def simple_call(**changes):
    arrays = {"q": (2, 3, 4, 64), "k": (2, 9, 2, 64), "v": (2, 9, 2, 64), "out": (2, 3, 4, 64)}
    call = {
        name: Ghost("bf16", shape, (number + 1) << 40) for number, (name, shape) in enumerate(arrays.items())
    }
    return call | changes


def test_formulas_have_pythons_values(gpus, tmp_path):
    draws = random.Random(SEED)
    # Products of two leaves fit the launcher's 128 bits, unless both are 2^64.
    integers = [random_formula(draws, 2) for _ in range(600)]
    integers = [formula for formula in integers if "*" not in formula or str(2**64) not in formula]
    integers = [formula for formula in integers if formula.count("*") < 3]
    parameters = [Scalar("pointer", f"{formula} % {2**64}") for formula in integers]
    parameters += [Scalar("f32", random_formula(draws, 2, real=True)) for _ in range(200)]
    parameters += [Scalar("i32", "1 // (batch - 2) if batch != 2 else batch == 2 or 1 // (batch - 2)")]
    both = probed(gpus, tmp_path, SPECS["invariant"], plan=probe(parameters))
    for q_offset, kv_offset, scale in [(-7, 2, 0.3), (7, -2, -1.5), (-8, -2, 0.5), (0, 2**30, 0.0)]:
        call = simple_call(q_offset=q_offset, kv_offset=kv_offset, scale=scale)
        assert len(set(compare(both, call)[0].parameters)) > 20


@pytest.mark.parametrize(
    "parameter, message",
    [
        (Scalar("i32", "batch * 1073741824"), "is 2147483648, outside -2147483648 to 2147483647"),
        (Scalar("pointer", "-batch"), "is -2, outside 0"),
        (Scalar("i64", "1 // (batch - 2)"), "cannot be computed"),
        (Scalar("i64", "q * q * q * q % 5"), "cannot be computed"),
    ],
)
def test_value_that_does_not_fit_is_refused_before_anything_is_queued(gpus, tmp_path, parameter, message):
    both = probed(gpus, tmp_path, SPECS["invariant"], plan=probe([parameter]))
    with pytest.raises(Refused, match=message):
        from_c(both, simple_call())
    assert gpus.events() == [] and gpus.context is None


def ghost(dtype, *shape, strides=None, address=9 << 40):
    return Ghost(dtype, shape, address, strides)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"q": None}, "kernel: q is not given"),
        ({"out": None}, "out is not given"),
        (
            {"q": ghost("f16", 2, 3, 4, 64)},
            r"q is f16\[2, 3, 4, 64\]; this kernel takes bf16\[any, any, 4, 64\]",
        ),
        ({"q": ghost("bf16", 2, 5, 4, 64)}, r"q is bf16\[2, 5, 4, 64\]; this kernel takes at most 4"),
        ({"q": ghost("bf16", 2, -3, 4, 64)}, "-3 entries on axis 1"),
        ({"q": ghost("bf16", *[2**31 - 1] * 8)}, "more than any GPU holds"),
        ({"v": ghost("bf16", 2, 8, 2, 64)}, r"takes bf16\[2, 9, 2, 64\]"),
        ({"k": ghost("bf16", 2, 9, 2, 64, address=0)}, "its data is NULL"),
        ({"k": ghost("bf16", 2, 9, 2, 64, address=1000)}, "multiples of 16 bytes"),
        ({"k": ghost("bf16", 2, 9, 2, 64, strides=(2000, 132, 64, 1))}, "multiples of 16 bytes"),
        ({"k": ghost("bf16", 2, 9, 2, 64, strides=(4096, 256, 128, 2))}, "must be contiguous"),
        ({"k": ghost("bf16", 2, 9, 2, 64, strides=(-2048, 128, 64, 1))}, "a stride is negative"),
        ({"out": ghost("bf16", 2, 3, 4, 64, strides=(0, 256, 64, 1))}, "its elements share memory"),
        ({"out": ghost("bf16", 2, 3, 4, 64, address=1 << 40)}, "out is the same memory as q"),
        ({"lse": ghost("f32", 2, 3, 4)}, r"takes f32\[2, 4, 3\]"),
        ({"lse": ghost("f32", 2, 4, 3, strides=(12, 0, 4))}, "its elements share memory"),
        ({"kv_lens": ghost("i32", 2, address=1002)}, "multiple of its element's size"),
        ({"kv_lens": ghost("i32", 2), "cache_lens": ghost("i32", 2)}, "so was cache_lens"),
        (
            {"k": ghost("bf16", 9, 2, 64), "v": ghost("bf16", 9, 2, 64), "cu_seqlens_k": ghost("i32", 3)},
            "ragged=True",
        ),
        ({"scale": float("nan")}, "scale is nan"),
        ({"q_offset": 0.5}, "q_offset is 0.5; give an integer"),
        ({"kv_offset": 2**31 - 9}, "9 positions from there overflow 32 bits"),
        ({"num_splits": 2**16}, "num_splits is 65536"),
        ({"k_scale": 2.0}, "k_scale is for an e4m3 cache"),
        ({"tables": {"%n": ghost("f32", 1)}}, 'this kernel has no table "%n"'),
    ],
)
def test_bad_call_is_refused_with_its_cause(gpus, kinds, changes, message):
    with pytest.raises(Refused, match=message) as refusal:
        from_c(kinds["invariant"], simple_call(**changes))
    assert refusal.value.status == BAD_ARGUMENT and gpus.events() == []


def test_c_refuses_rows_of_another_length(gpus, tmp_path):
    chosen = attnc.table(name="chosen", dtype="i32", ndim=3, row_length=2)
    both = probed(gpus, tmp_path, attnc.Attention(**SMALL, mask=lambda b, h, q, k: (chosen[b, q] == k).any()))
    from_c(both, simple_call(tables={"chosen": ghost("i32", 2, 9, 2)}))
    with pytest.raises(Refused, match=r"chosen.*\[2, 9, 3\]"):
        from_c(both, simple_call(tables={"chosen": ghost("i32", 2, 9, 3)}))


def test_c_refuses_the_spoilt_calls_that_python_does(gpus, kinds):
    draws, refusals = random.Random(SEED), 0
    extras = {"sinks": ghost("f32", 4), "q_scale": 2.0, "cu_seqlens_q": ghost("i32", 3)}
    for both in [kinds[name] for name in SPECS if name not in ALIKE] * 40:
        call = random_call(draws, both.kernel)
        holder = draws.choice([call, call, call, call.get("tables", call)])
        names = [
            name for name, value in holder.items() if isinstance(value, Ghost) and name not in ("lse", "out")
        ]
        array = holder[name := draws.choice(names)]
        axis = draws.randrange(len(array.shape) or 1)
        longer = tuple(size + (number == axis) for number, size in enumerate(array.shape))
        spoilt = [
            {"dtype": "i16"},
            {"shape": (*array.shape, 2)},
            {"shape": array.shape[1:]},
            {"shape": longer},
        ]
        if draws.random() < 0.8:
            holder[name] = replace(array, strides=None, **draws.choice(spoilt))
        elif holder is call and draws.random() < 0.5:
            call.update([draws.choice(list(extras.items()))])
        elif holder is not call:
            del holder[name]
        elif name not in ("q", "k", "kv_cache"):
            call[name] = None
        try:
            from_c(both, call)
        except Refused:
            refusals += 1
            lse = call.pop("lse", None)
            with pytest.raises(attnc.Error):
                both.kernel(**call, return_lse=lse is not None)
        else:
            compare(both, call)
    assert refusals > 200


def test_struct_may_be_that_of_any_release(gpus, kinds):
    class Later(ctypes.Structure):
        _fields_ = (("call", Call), ("option", ctypes.c_int64))

    both, later = kinds["invariant"], Later(c_call(simple_call()))
    later.call.size = ctypes.sizeof(Later)
    both.launcher.launch(both.handle, later, WORKSPACE, stream=STREAM)
    assert gpus.events() == from_c(both, simple_call())[1] != []
    later.option = 1
    with pytest.raises(Refused, match="newer than this bundle"):
        both.launcher.launch(both.handle, later)
    later.call.size, later.call.array_count = FIRST_RELEASES_SIZE, 1  # which lies past that size
    both.launcher.launch(both.handle, later, WORKSPACE, stream=STREAM)
    assert gpus.events() == from_c(both, simple_call())[1]
    later.call.size = FIRST_RELEASES_SIZE - 8
    with pytest.raises(Refused, match=r"set it to sizeof\(attnc_call\)"):
        both.launcher.launch(both.handle, later)


def test_mistakes_that_only_c_allows(gpus, kinds):
    both = kinds["invariant"]
    launch, call = both.launcher.launch, c_call(simple_call())
    size = both.launcher.workspace_bytes(both.handle, call)
    for workspace, given in ((WORKSPACE, size - 1), (None, size)):
        with pytest.raises(Refused, match=f"this call needs {size};"):
            launch(both.handle, call, workspace, given)
    with pytest.raises(Refused, match="kernel is NULL"):
        launch(None, call)
    for spoil, message in (
        (lambda call: setattr(call.scale, "value", 2), "not marked as given"),
        (lambda call: setattr(call.k, "dtype", 99), "k has dtype 99"),
        (lambda call: setattr(call.k, "ndim", 9), "k has ndim 9"),
        (lambda call: setattr(call, "table_count", 1), "tables is NULL"),
    ):
        spoil(call := c_call(simple_call()))
        with pytest.raises(Refused, match=message):
            launch(both.handle, call)
    assert gpus.events() == []


def test_size_query_needs_only_shapes(kinds):
    both, call = kinds["invariant"], simple_call(lse=ghost("f32", 2, 4, 3))
    shapes = {name: replace(array, address=0) for name, array in call.items() if name != "out"}
    sizes = [
        both.launcher.workspace_bytes(both.handle, c_call(each)) for each in (call, shapes, simple_call())
    ]
    assert sizes == [1280, 1280, 768]


def test_threads_share_a_kernel(gpus, kinds):
    both, draws = kinds["dense"], random.Random(SEED)
    calls = [random_call(draws, both.kernel) for _ in range(40)]
    alone = [from_c(both, call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: from_c(both, call), calls * 5)) == alone * 5


def test_wrong_gpu_is_refused(gpus, tmp_path):
    kernel = build_probes(tmp_path, {"kernel": SPECS["invariant"]}, ("sm_90a", "sm_100a"))["kernel"]
    for gpu, capability in (("A100", r"8\.0"), ("B300", r"10\.3"), ("T4", r"7\.5")):
        message = f"is for sm_100a or sm_90a, and .* a Fake GPU of compute capability {capability}"
        with pytest.raises(Refused, match=message) as refusal:
            opened(gpus, tmp_path / "kernel", gpu)
        assert refusal.value.status == WRONG_GPU
        with pytest.raises(attnc.Error, match=message):
            kernel(**{name: replace(array, device=NUMBERS[gpu]) for name, array in simple_call().items()})


def test_gpu_with_too_little_shared_memory(gpus, tmp_path):
    both = probed(gpus, tmp_path, SPECS["invariant"], "A10", ("sm_80",), probe(shared_bytes=150_000))
    with pytest.raises(Refused, match=r"needs 150000 bytes of shared memory, .* 101376"):
        from_c(both, simple_call())
    assert gpus.events() == []


def pairs_plan():
    """Its formulas are those of the first release's pair kernels."""
    grid = ("max(1, min(sm_count // 2, 1000)) * 2",)
    launch = Launch("probe", grid, 384, 200_000, (Scalar("i32", "max(1, sm_count // 2)"),), {}, 2)
    return Plan("256 * (sm_count // 2)", (launch,))


@pytest.mark.parametrize("lone_sms, pairs", [(0, 74), (6, 71)])
def test_grid_has_only_the_clusters_that_fit_at_once(gpus, tmp_path, lone_sms, pairs):
    gpus.variable("lone_sms").value = lone_sms
    both = probed(gpus, tmp_path, SPECS["invariant"], "B200", ("sm_100a",), pairs_plan())
    call = {name: replace(array, device=both.device) for name, array in simple_call().items()}
    (launch,) = compare(both, call)
    assert (launch.grid, launch.parameters) == ((2 * pairs, 1, 1), [pairs.to_bytes(4, "little")])
    assert from_c(both, call)[0] == 256 * pairs + 256


def test_gpu_on_which_no_cluster_fits(gpus, tmp_path):
    gpus.variable("lone_sms").value = 148
    both = probed(gpus, tmp_path, SPECS["invariant"], "B200", ("sm_100a",), pairs_plan())
    call = {name: replace(array, device=both.device) for name, array in simple_call().items()}
    with pytest.raises(Refused, match=r"none fits on the Fake GPU; build with ctas=1"):
        from_c(both, call)
    with pytest.raises(attnc.Error, match=r"clusters of 2 CTAs, and none fits .* ctas=1"):
        both.kernel(**call)
    assert gpus.events() == [] and gpus.context is None


def test_driver_errors_are_reported_and_nothing_stays_loaded(gpus, kinds):
    both, loaded = kinds["dense"], gpus.variable("loaded_modules")
    before = loaded.value
    with pytest.raises(Refused, match="no CUDA context"):
        both.launcher.open()
    gpus.make_current("H100")
    gpus.variable("failure_of_load").value = 3
    with pytest.raises(Refused, match=r"CUDA_ERROR_FAKE \(200\) while loading") as refusal:
        both.launcher.open()
    assert (refusal.value.status, loaded.value) == (DRIVER_ERROR, before)
    handle = both.launcher.open()
    assert loaded.value == before + len(both.kernel.entries)
    gpus.make_current("B200")
    both.launcher.close(handle)
    assert (loaded.value, gpus.context) == (before, 100 + NUMBERS["B200"])

    gpus.launch_result = 719
    with pytest.raises(Refused, match=r"\(719\) while launching"):
        from_c(kinds["invariant"], simple_call())
    assert gpus.context == 100 + NUMBERS["B200"]
