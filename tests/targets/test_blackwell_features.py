"""Sparse attention, low precision and gradients on each Blackwell target: right, and with no spills."""

import pytest

from attnc import simulator
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.compiler.ptxas import assemble

from ..support.backends import Simulator
from ..support.inputs import decode, dense, latent, sequences

pytestmark = pytest.mark.slow
TARGETS = ("sm_100a", "sm_103a", "sm_120a")
FP8 = {"dtype": "e4m3", "fp8_mma": True, "fp8_scales": "head"}


def listed(**fields):
    return LatentScenario([1, 1], [200, 90], indices="slots", listed=70, **fields).arguments()


FORWARD = {
    "lists of blocks": lambda: dense(140, 400, depth=128, heads=1, block_size=(128, 64), mask="causal"),
    "gathered blocks": lambda: decode([200, 40], block_size=(1, 16)),
    "exact map": lambda: dense(140, 300, depth=128, heads=1, mask="user-stripes"),
    "lists of tokens, 16 heads": lambda: listed(cache="fp8_flashmla"),
    "lists of tokens, 128 heads": lambda: listed(heads=128),
    "NVFP4 prefill": lambda: dense(140, 200, depth=128, heads=1, kv_format="nvfp4", fp8_scales="head"),
    "NVFP4 decode": lambda: decode([200, 3], kv_format="nvfp4_trtllm", fp8_scales="head"),
    "FP8 MMAs, prefill": lambda: dense(140, 300, depth=128, heads=1, mask="causal", **FP8),
    "FP8 MMAs, decode": lambda: decode([300, 3], depth=256, **FP8),
    "640-byte queries": lambda: latent([130, 3], cache="fp8_token", quantized_q=True),
    "depth 512, pages of 1": lambda: decode([130, 3], depth=512, page_size=1),
    "depth 512, FP8 pages of 5": lambda: sequences([70], [90], depth=512, page_size=5, fp8_scales="head"),
}
BACKWARD = {
    "causal": lambda: dense(140, 200, depth=128, mask="causal"),
    "lists of blocks": lambda: dense(140, 300, heads=1, block_size=(128, 128)),
    "lists of tokens": lambda: listed(),
}


@pytest.fixture
def spills(monkeypatch, target):
    """The spilled bytes of each launch."""
    found, launch = [], simulator.launch

    def record(ptx, *arguments, **options):
        found.append(assemble(ptx, target).spill_bytes)
        return launch(ptx, *arguments, **options)

    monkeypatch.setattr(simulator, "launch", record)
    return found


@pytest.mark.parametrize(
    ("target", "problem"),
    [(x, name) for x in TARGETS for name in FORWARD if x != "sm_120a" or "FP8 MMAs" not in name],
)
def test_forward(target, problem, spills):
    Simulator(target).check(FORWARD[problem]())
    assert set(spills) == {0}


@pytest.mark.parametrize("problem", BACKWARD)
@pytest.mark.parametrize("target", TARGETS)
def test_backward(target, problem, spills):
    Simulator(target).check_gradients(BACKWARD[problem]())
    assert set(spills) == {0}
