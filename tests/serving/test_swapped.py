"""Swapped operands, on each kind of MMA, whether or not they are that problem's default."""

import numpy as np
import pytest

import attnc
from attnc import _attention, _mla
from attnc._recall import Recall
from attnc.kernels.schedules import default_schedule
from attnc.tunings import store

from ..support.inputs import decode, latent, sequences

each_mma = pytest.mark.parametrize(
    "backend",
    [
        *("sm_100a", "sm_90a", "sm_120a"),
        *(
            pytest.param(name, marks=pytest.mark.gpu)
            for name in ("gpu", "gpu-sm_120a_on_sm_90a", "gpu-sm_80")
        ),
    ],
    indirect=True,
)


@pytest.fixture
def swap(monkeypatch):
    """Make the one-call forms swap their operands. The result changes other fields too."""
    changes = {}

    def schedule_for(problem, target, entry):
        options = {"short_queries": True, "split_keys": "split" in entry, "swapped": True}
        return default_schedule(problem, target, **options).replace(**changes)

    monkeypatch.setattr(store, "default_for", schedule_for)
    for module in (_attention, _mla):
        old = module._recall
        fresh = Recall(old._spec_type, old._trace, old._entries_type, old._kernel_type)
        monkeypatch.setattr(module, "_recall", fresh)
    return changes.update


def whole(arguments):
    return arguments | {"num_splits": 1}


def rising(arguments):
    """Each warp's keys in turn hold some row's new maximum."""
    arguments["q"] *= 16
    return whole(arguments)


CASES = {
    "sinks, several tokens": lambda: whole(decode([300, 0, 1, 129], q_len=5)),
    "splits": lambda: decode([520, 3]) | {"num_splits": 3},
    "sharp scores": lambda: rising(decode([700], q_len=3)),
    "FP8 cache": lambda: rising(decode([300, 17], q_len=3, fp8_scales="head")),
    "FP8 queries": lambda: whole(decode([200], dtype="e4m3", fp8_scales="tensor")),
    "FP16, pages of 5, ALiBi": lambda: whole(
        decode([200, 7], q_len=2, dtype="f16", page_size=5, score="alibi")
    ),
    "FP8 pages of 1, tree": lambda: whole(
        decode([150], q_len=6, fp8_scales="tensor", page_size=1, mask="tree")
    ),
    "e5m2": lambda: whole(decode([200], kv_format="e5m2", fp8_scales="head")),
    "4 bits": lambda: whole(decode([200], kv_format="nvfp4", fp8_scales="tensor")),
    "4 bits, deep, interleaved scales": lambda: whole(
        decode([200, 17], q_len=2, kv_format="nvfp4_vllm", fp8_scales="head", depth=192, page_size=8)
    ),
    "dropout": lambda: whole(decode([200], q_len=3, fp8_scales="head", dropout_p=0.25)),
    "depth 72, groups of 3, bias": lambda: whole(decode([200], depth=72, heads=6, score="bias")),
    "FP8 of depth 80, FP32 output": lambda: whole(
        decode([200], depth=80, fp8_scales="head", out_dtype="f32")
    ),
    "depth 192, values of 128": lambda: whole(decode([200], depth=192, v_depth=128, fp8_scales="head")),
    "many queries": lambda: whole(sequences([70, 9], [150, 9], mask="user-documents", score="softcap")),
    "MLA, one scale": lambda: whole(latent([200, 3], cache="fp8")),
    "MLA, 656 bytes": lambda: whole(latent([200, 3], q_len=2, cache="fp8_flashmla")),
    "MLA, token scales": lambda: whole(latent([150], cache="fp8_token", heads=24)),
    "MLA, block scales": lambda: whole(latent([150], cache="fp8_block32")),
}


@each_mma
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_case(backend, swap, case):
    backend.check(CASES[case]())


@pytest.mark.parametrize("backend", ["sm_90a"], indirect=True)  # the other targets' defaults do
def test_fp8_is_widened_in_registers(backend, swap):
    backend.check(CASES["FP8 cache"]())


@each_mma
@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"rescale_threshold": 0}, {"guess_maximum": True}], ids=str)
def test_other_softmaxes(backend, swap, fields):
    swap(fields)
    backend.check(CASES["sharp scores"]())


@each_mma
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "scaled",
        "gated",
        "dropped",
        "largest",
        "residual",
        "exponential values",
        "cosine",
        "statistics",
        "linear",
    ],
)
def test_program(backend, swap, name):
    backend.check_program(whole(sequences([5, 1], [200, 30], depth=128, mask="causal", program=name)))


@each_mma
@pytest.mark.slow
def test_a_nan_stays_in_its_row(backend, swap):
    arguments = CASES["sinks, several tokens"]()
    arguments["q"][0, 1, 2] = np.nan
    is_nan = np.isnan(backend.run(arguments)[0].astype(np.float32)).any(-1)
    assert np.argwhere(is_nan).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("target", "dtype", "fields", "message"),
    [
        (
            "sm_100a",
            "bf16",
            {"key_rows": 64},
            "scores.0 has 64 columns\n.*key_rows that are a multiple of 128",
        ),
        ("sm_100a", "bf16", {"query_rows": 8}, "has 8 rows\n.*multiple of 16"),
        ("sm_100a", "bf16", {"ctas": 2, "work_queue": "static"}, "ctas is 2; use 1 with swap_operands"),
        ("sm_120a", "f32", {}, "has FP32 operands\n.*swap_operands=False"),
    ],
)
def test_refusals(swap, target, dtype, fields, message):
    swap(fields)
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(attnc.Attention(head_dim=64, dtype=dtype, max_q_len=1), target)
