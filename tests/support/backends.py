"""Run NumPy arguments through the public API, in the simulator or on the GPU, and judge the result."""

import contextlib
import functools
import math

import numpy as np
import pytest

import attnc
from attnc import _attention, _mla
from attnc._targets import best_target
from attnc.commands.verify.accuracy import judge
from attnc.commands.verify.arithmetic import numpy_dtype
from attnc.commands.verify.arrays import TorchArrays
from attnc.commands.verify.gradient_accuracy import by_name, judge_gradients
from attnc.commands.verify.gradients import (
    count_softmaxes,
    expected_gradients,
    random_gradients,
    with_named_tables,
)
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.commands.verify.scenario import Scenario, expected_for, placed
from attnc.compiler.targets import TARGETS
from attnc.dtypes import LONG_NAMES
from attnc.kernels.formats import KV_FORMATS
from attnc.runtime.simulation import simulating

GUARD_ELEMENTS = 4096
GUARD_VALUE = 72.0  # e4m3 holds it too
COMPILED_IN = (
    "mask",
    "score",
    "program",
    "batch_invariant",
    "out_dtype",
    "cache",
    "block_size",
    "fp8_mma",
    "v_head_dim",
)

on_sm_80 = pytest.mark.parametrize(
    "backend", ["sm_80", pytest.param("gpu-sm_80", marks=pytest.mark.gpu)], indirect=True
)
on_other_targets = pytest.mark.parametrize(
    "backend",
    [
        *("sm_80", "sm_103a", "sm_120a"),
        *(pytest.param(f"gpu-{name}", marks=pytest.mark.gpu) for name in ("sm_80", "sm_120a_on_sm_90a")),
    ],
    indirect=True,
)


def assert_right(expected, out, lse=None):
    __tracebackhide__ = True
    verdict = judge(expected, out, lse)
    assert verdict.passed, str(verdict)


def assert_same_bits(first, second):
    __tracebackhide__ = True
    assert first.dtype == second.dtype
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (first, second)))


class Backend:
    """Subclasses have `target`, `options`, and `put`, `get` and `empty` for their arrays."""

    def call(self, arguments, kernel=None, **options):
        """Return what attnc returns. `kernel` is a compiled one, in place of the one-call form."""
        rest = placed(arguments, self.put)
        latent = "kv_cache" in rest
        arrays = [rest.pop(name) for name in (("q", "kv_cache") if latent else "qkv")]
        with self.surroundings():
            if kernel is None:
                one_call = attnc.mla_decode if latent else attnc.attention
                return one_call(*arrays, **rest, **options, **self.options)
            return kernel(
                *arrays, **{name: rest[name] for name in rest if name not in COMPILED_IN}, **options
            )

    def surroundings(self):
        return contextlib.nullcontext()

    def run(self, arguments, kernel=None):
        """Return the output and the LSE as NumPy arrays."""
        return tuple(map(self.get, self.call(arguments, kernel, return_lse=True)))

    def check(self, arguments, expected=None, kernel=None, **reference_options):
        """Like `run`, but into a poisoned output between guards, and compared with float64."""
        __tracebackhide__ = True
        q = arguments["q"]
        depth = arguments.get("v_head_dim", 512) if "kv_cache" in arguments else arguments["v"].shape[-1]
        form = None if "kv_cache" in arguments else KV_FORMATS.get(arguments.get("cache"))
        shape = (*q.shape[:-1], form.depth(depth) if form else depth)
        inside = slice(GUARD_ELEMENTS, GUARD_ELEMENTS + math.prod(shape))
        dtype = arguments.get("out_dtype") or ("bf16" if q.itemsize == 1 else None)
        dtype = numpy_dtype(LONG_NAMES[dtype]) if dtype else q.dtype
        memory = np.full(inside.stop + GUARD_ELEMENTS, GUARD_VALUE, dtype)
        memory[inside] = np.nan
        memory = self.put(memory)
        _, lse = self.call(arguments, kernel, out=memory[inside].reshape(shape), return_lse=True)

        memory, lse = self.get(memory), self.get(lse)
        out = memory[inside].reshape(shape)
        assert (np.delete(memory, inside) == GUARD_VALUE).all(), "wrote outside the output"
        assert lse.dtype == np.float32 and lse.shape == (*shape[:-3], shape[-2], shape[-3])
        assert_right(expected or expected_for(arguments, self.target, **reference_options), out, lse)
        return out, lse

    def check_program(self, arguments, kernel=None, **options):
        """Compare each of a program's outputs with float64, and return them."""
        __tracebackhide__ = True
        results = self.call(arguments, kernel, **options)
        outs = [self.get(out) for out in (results if isinstance(results, tuple) else [results])]
        for number, out in enumerate(outs):
            assert_right(expected_for(arguments, output=number), out)
        return outs

    def check_gradients(self, scenario, kernel=None, wanted=None, through_lse=False, d_outs=None, **options):
        """Compare each gradient with float64, and return them by name. It takes a scenario or its arguments.

        Floating tables are given by name, so a `kernel` needs the functions of `with_named_tables`. `options`
        are for the backward call alone.
        """
        __tracebackhide__ = True
        arguments = scenario.arguments() if isinstance(scenario, Scenario | LatentScenario) else scenario
        given = with_named_tables(arguments, self.put)
        has_lse = count_softmaxes(arguments) == 1
        results = self.call(given, kernel, return_lse=has_lse)
        results = results if isinstance(results, tuple) else (results,)
        outs, lse = (results[:-1], results[-1]) if has_lse else (results, None)
        drawn = random_gradients([self.get(each) for each in results], arguments["q"])
        d_outs, d_lse = d_outs or drawn[: len(outs)], drawn[-1] if has_lse and through_lse else None

        is_latent = "kv_cache" in given
        arrays = [given.pop(x) for x in (("q", "kv_cache", "page_table", "kv_lens") if is_latent else "qkv")]
        d_out, out = (each if len(each) > 1 else each[0] for each in (tuple(map(self.put, d_outs)), outs))
        options |= {"wanted": wanted, "d_lse": None if d_lse is None else self.put(d_lse)}
        with self.surroundings():
            if kernel is None:
                backward = _mla.mla_backward if is_latent else _attention.attention_backward
                found = backward(d_out, *arrays, out, lse, **given, **options, **self.options)
            else:
                given = {name: given[name] for name in given if name not in COMPILED_IN}
                found = kernel.backward(d_out, *arrays, out, lse, **given, **options)
        found = {name: self.get(gradient) for name, gradient in by_name(found).items()}
        verdict = judge_gradients(expected_gradients(arguments, d_outs, d_lse), found, wanted)
        assert verdict.passed, str(verdict)
        return found

    def merge(self, outs, lses, sinks=None, **options):
        """Take this back end's arrays, and return NumPy's."""
        with self.surroundings():
            return tuple(map(self.get, attnc.merge(outs, lses, sinks, **options, **self.options)))

    def compile(self, **fields):
        return attnc.compile(attnc.Attention(**fields), target=self.target)


class Simulator(Backend):
    on_gpu = False

    def __init__(self, target, seed=0):
        self.target, self.seed, self.sm_count = target, seed, 4
        self.options = {"target": target}

    def surroundings(self):
        """Each call gets another order of warps and completions."""
        self.seed += 1
        return simulating(seed=self.seed, sm_count=self.sm_count)

    def put(self, array):
        return array

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array

    def empty(self, shape, dtype):
        return np.empty(shape, dtype)


class Gpu(Backend):
    on_gpu = True

    def __init__(self, device=0, target=None):
        import torch

        self.torch, self.device = torch, torch.device("cuda", device)
        self.arrays = TorchArrays(self.device)
        self.target = target or best_target(torch.cuda.get_device_capability(device)).name
        self.options = {"target": target} if target else {}
        self.can_run = TARGETS[self.target].runs_on(torch.cuda.get_device_capability(device))

    def put(self, array):
        return self.arrays.put(array)

    def get(self, tensor):
        assert tensor.device == self.device
        return self.arrays.get(tensor)

    def empty(self, shape, dtype):
        return self.torch.empty(shape, dtype=getattr(self.torch, np.dtype(dtype).name), device=self.device)

    def stall(self):
        """Keep the current stream busy for tens of milliseconds."""
        self.torch.cuda._sleep(10**8)


@functools.cache
def why_no_gpu():
    try:
        import torch
    except ImportError:
        return "needs a GPU, and PyTorch to reach it"
    if not torch.cuda.is_available():
        return "needs a GPU"
    if best_target(torch.cuda.get_device_capability(0)) is None:
        return f"needs a GPU for {' or '.join(TARGETS)}, not {torch.cuda.get_device_name(0)}"
    return None
