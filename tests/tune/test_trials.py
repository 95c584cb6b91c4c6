"""The tuner's inputs and reference, and that its check tells right kernels from wrong ones."""

import numpy as np
import pytest

from attnc.commands.tune.expected import expected_of
from attnc.commands.tune.gradient_trials import GradientTrials
from attnc.commands.tune.inputs import Inputs
from attnc.commands.tune.trials import Trials
from attnc.commands.verify.arrays import NUMPY
from attnc.commands.verify.latent import mla_reference
from attnc.commands.verify.reference import reference
from attnc.commands.verify.scenario import first_sequence

from ..support.backends import Gpu
from .jobs import IDS, job, request, saved_ids

SLOPES = np.array([0.5, 0.1, 0.02, 0.004], np.float32)
PLAIN = {
    "causal": {"mask": lambda b, h, q, k: k <= q},
    "decode": {"score": lambda s, b, h, q, k: s - SLOPES[h] * abs(q - k)},
    "documents": {"mask": lambda b, h, q, k: IDS[q] == IDS[k], "score": lambda s, *at: 5 * np.tanh(s / 5)},
    "tf32": {"mask": lambda b, h, q, k: (k <= q) & (q - k <= 40)},
    "four_bits": {"cache": "nvfp4_vllm"},
    "fp8": {"fp8_mma": True},
    "blocks": {"mask": lambda b, h, q, k: k <= q, "block_size": (64, 32)},
    "latent_slots": {"cache": "bf16", "v_head_dim": 32, "score": lambda s, b, h, q, k: s + (q - k) % 3},
    "latent": {"cache": "bf16"},
    "latent_blocks": {"cache": "fp8_block64"},
    "latent_fp8": {"cache": "fp8_native", "fp8_mmas": True},
    "latent_640": {"cache": "fp8_token"},
    "latent_656": {"cache": "fp8_flashmla"},
}


def tables_for(name, folder):
    return {"ids": saved_ids(folder)} if name == "documents" else {}


@pytest.mark.parametrize("name", PLAIN)
def test_the_graphs_reference_agrees_with_the_plain_one(name, tmp_path):
    tuned = job(name, kv_lens=(150, 90), target="sm_100a", **tables_for(name, tmp_path))
    inputs = Inputs(tuned, tuned.workload, NUMPY)
    ours = expected_of(tuned, inputs)
    plain = (mla_reference if name.startswith("latent") else reference)(**inputs.arguments | PLAIN[name])
    np.testing.assert_array_equal([ours.sequences, ours.tokens], [plain.sequences, plain.tokens])
    np.testing.assert_allclose(ours.out, plain.out, atol=1e-5)
    np.testing.assert_allclose(ours.lse, plain.lse, atol=1e-5)
    assert (ours.dtype, ours.has_score) == (plain.dtype, plain.has_score)
    error, plain_error = (np.sqrt(np.mean((each.baseline - each.out) ** 2)) for each in (ours, plain))
    assert 0.6 * plain_error < error < 1.4 * plain_error  # they round at slightly different places


KINDS = [*PLAIN, "invariant", "no_softmax", "two_outputs"]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("documents", None),
        ("invariant", None),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in KINDS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in KINDS),
    ],
)
def test_a_default_schedule_passes(name, device, tmp_path):
    if device:
        pytest.importorskip("torch")
    target = Gpu().target if device == "cuda" else "sm_90a"
    trials = Trials(request(name, kv_lens=(150, 90), target=target, **tables_for(name, tmp_path)), device)
    assert trials.fault_of(trials._job.default) is None


@pytest.fixture(scope="module")
def causal():
    return Trials(request("causal"), None)


def fault_after(spoil, trials, monkeypatch):
    outs = [out.copy() for out in trials._default_outs]
    lse = trials._expected[0].lse.reshape(2, -1, 4).swapaxes(1, 2).astype("f4")
    spoil(outs[-1], lse)
    monkeypatch.setattr(trials, "_run", lambda schedule: (outs, lse))
    return trials.fault_of(trials._job.default)


def test_a_wrong_result_is_found(causal, monkeypatch):
    def late_row(out, lse):
        out[1, 140, 3, 5] += 0.05

    def one_lse(out, lse):
        lse[0, 1, 20] += 0.05

    assert fault_after(lambda out, lse: None, causal, monkeypatch) is None
    assert "out is wrong in 1 of" in fault_after(late_row, causal, monkeypatch)
    assert "lse is wrong in 1 of" in fault_after(one_lse, causal, monkeypatch)


def test_every_output_is_checked(monkeypatch):
    def one_maximum(largest, lse):
        largest[1, 140, 3] += 0.2

    trials = Trials(request("two_outputs", kv_lens=(150, 90), q_len=150), None)
    assert fault_after(lambda out, lse: None, trials, monkeypatch) is None
    assert "out is wrong in 1 of" in fault_after(one_maximum, trials, monkeypatch)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_lost_row_outside_the_sample_is_found(causal, monkeypatch, value):
    out = causal._default_outs[0].copy()
    out[1, 77, 2] = value
    monkeypatch.setattr(causal, "_expected", [each.only(each.tokens != 77) for each in causal._expected])
    monkeypatch.setattr(causal, "_run", lambda schedule: ([out], None))
    assert "far from the default" in causal.fault_of(causal._job.default)


def test_bits_that_depend_on_the_batch_are_found(monkeypatch):
    trials = Trials(request("invariant", kv_lens=(150, 90)), None)
    alone = first_sequence(trials._inputs.arguments)
    monkeypatch.setattr(
        "attnc.commands.tune.trials.first_sequence", lambda _: alone | {"scale": alone["scale"] * 1.01}
    )
    assert "depend on the rest of the batch" in trials.fault_of(trials._job.default)


def test_a_large_workload_is_sampled_from_its_first_longest_and_last_sequences():
    tuned = job("causal", batch=5, q_len=2000, kv_lens=(2000, 2000, 2100))
    expected = expected_of(tuned, Inputs(tuned, tuned.workload, NUMPY))
    assert set(expected.sequences) == {0, 2, 4}
    assert {0, 1999} <= set(expected.tokens) and len(expected.tokens) < 2000
    assert expected.out.shape == (len(expected.tokens), 4, 64)


@pytest.mark.slow
def test_gradients_that_lack_a_tile_fail():
    trials = GradientTrials(request("causal", backward=True), None)
    assert trials.fault_of(trials._job.default) is None
    trials._leading[0][0][:, 64:80] = 0  # as if those queries were skipped
    assert "far from the default" in trials.fault_of(trials._job.default)
