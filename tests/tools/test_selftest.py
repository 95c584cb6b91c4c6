"""The self-test without a GPU: its own arrays are put in host memory, so its checks run in the simulator."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import attnc
from attnc.commands.bench.cases import CASES
from attnc.commands.selftest import checks, run, timings
from attnc.commands.selftest.device_array import DeviceArray
from attnc.commands.selftest.run import run_apart
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.commands.verify.scenario import Scenario

SMALL = checks.Check(Scenario([70], [90], sinks=True))
MERGED = checks.Check(
    Scenario([1, 1], [300, 0], heads=8, kv_heads=2, depth=128, page_size=16, mask="causal", sinks=True),
    num_splits=3,
    merged=True,
)
LATENT = checks.Check(
    LatentScenario([1, 1], [130, 0], cache="fp8_native", mask="causal", sinks=True), num_splits=2
)
GRADIENTS = checks.GradientCheck(Scenario([40], [50], mask="causal"))


class HostMemory:
    dlpack_device = (1, 0)
    copy = staticmethod(ctypes.memmove)

    def __init__(self):
        self.buffers = []

    def allocate(self, count):
        self.buffers.append(np.empty(count, np.uint8))
        return self.buffers[-1].ctypes.data


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.int64, np.uint8, np.bool_])
def test_numpy_reads_the_arrays_through_dlpack(dtype):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype)
    array = DeviceArray(values, HostMemory())
    np.testing.assert_array_equal(np.from_dlpack(array).copy(), values, strict=True)


def test_permuted_array_is_a_view():
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    view = DeviceArray(values, HostMemory()).permuted((2, 0, 1))
    for seen in (np.from_dlpack(view), view.to_numpy()):
        np.testing.assert_array_equal(seen, values.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "check", [SMALL, MERGED, LATENT, GRADIENTS], ids=["plain", "merged", "mla", "gradients"]
)
def test_check_passes_a_right_kernel(check):
    passed, line = check.run(HostMemory())
    assert passed, line


def test_check_fails_a_wrong_kernel(monkeypatch):
    attention = checks.attention
    monkeypatch.setattr(checks, "attention", lambda **arguments: attention(**arguments, scale=0.14))
    passed, line = SMALL.run(HostMemory())
    assert not passed and "out is wrong" in line


def test_check_that_cannot_run_is_a_failure_with_its_reason(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    passed, line = run_apart("one tile", 0)
    assert not passed and "DeviceError" in line


@pytest.mark.slow
def test_timing_calls_its_kernel():
    case = replace(CASES["M2"], q_heads=16, q_lens=(1,), kv_lens=(64,))
    assert re.fullmatch(
        r"[\d,.]+ us, 0 GB/s; MLA decode: 1 × 64, 16 heads", timings.time_case(case, HostMemory())
    )


def test_report_has_every_line_and_the_timings(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "open_gpu", lambda _: None)
    monkeypatch.setattr(run, "_describe", lambda _: ["GPU       some"])
    monkeypatch.setattr(run, "run_apart", lambda name, _: (name != "P6", f"about {name}"))
    assert run.selftest(only="one tile", report=tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert report == capsys.readouterr().out
    assert re.search(r"some\n\npass  one tile.*time  P1 +about P1.*none  P6", report, re.DOTALL)
    with pytest.raises(attnc.Error, match="--report: cannot write"):
        run.selftest(report=tmp_path)


def test_command_says_that_it_needs_a_gpu():
    command = [sys.executable, "-P", "-m", "attnc", "selftest"]
    result = subprocess.run(
        command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "needs a GPU" in result.stderr and "Traceback" not in result.stderr
