"""A sample of `python -m tests.frameworks.sweep`: an architecture for each way of calling attention."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from .common import quick, thorough
from .sweep import compare

# The cases that each must match in.
SAMPLE = {
    "bart": "prefill decode",  # cross-attention
    "bridgetower": "prefill",  # one mask for layers with different queries
    "deepseek_v32": "prefill decode packed",  # an indexer chooses tokens
    "deepseek_v4": "prefill decode",  # lengthens its mask, if that is a tensor
    "distilbert": "prefill packed",  # keeps its positions to itself
    "doge": "prefill decode packed",  # makes a bias of its mask
    "git": "prefill",  # only its vision part uses the interface
    "glm_moe_dsa": "prefill decode packed",
    "layoutlm": "prefill packed",  # makes its own mask of padding
    "minimax_m3_vl_text": "prefill decode packed",  # an indexer chooses blocks
    "modernbert": "prefill packed",  # a window on both sides
    "moshi": "prefill decode packed",  # makes no mask without padding
    "opt": "prefill decode packed",  # always makes a mask of padding
    "swin": "prefill",
    "vit": "prefill",
    "whisper": "prefill decode",
}


def assert_matches(kind, cases, device):
    __tracebackhide__ = True
    verdict, detail = compare.compare(kind, device)
    assert verdict == compare.MATCHED, detail
    assert [case.split()[0] for case in detail.split(", ")] == cases.split()


@quick
def test_a_model_that_computes_with_its_mask(device):
    assert_matches("lasr_encoder", "prefill", device)


@thorough
@pytest.mark.parametrize("kind", SAMPLE)
def test_architecture(device, kind):
    assert_matches(kind, SAMPLE[kind], device)


def test_refused_architecture():
    verdict, detail = compare.compare("falcon")
    assert verdict == compare.REFUSED and "code of its own" in detail


def test_the_sweep_finds_a_wrong_attention():
    def without_mask(attention, module, query, key, value, mask, scaling, **_):
        weights = (query @ key.mT * scaling).float().softmax(-1)
        return (weights @ value.float()).transpose(1, 2).contiguous(), None

    with compare.standing_in(without_mask):
        assert compare.compare("bert").verdict == compare.WRONG
        assert compare.compare("vit").verdict == compare.MATCHED
