"""Each family on the targets that the other tests leave out."""

import numpy as np
import pytest

import attnc

from ..simulator.own_case import OwnCase
from ..support.backends import Simulator, on_other_targets
from ..support.inputs import decode, dense, latent, sequences

PROBLEMS = {
    "causal": lambda: dense(300, 330, depth=128, heads=1, mask="causal"),
    "depth 64, soft cap, sinks": lambda: dense(270, 200, score="softcap", sinks=True),
    "depth 256": lambda: dense(140, 200, depth=256, heads=1, mask="window"),
    "depth 512": lambda: dense(70, 150, depth=512, heads=1),
    "ragged, FP8 pages": lambda: sequences([150, 1], [150, 90], ragged=True, page_size=16, fp8_scales="head"),
    "decode": lambda: decode([520, 0, 1]),
    "decode, pages of 1": lambda: decode([200, 3], q_len=3, page_size=1),
    "decode, FP8": lambda: decode([200, 3], fp8_scales="tensor"),
    "MLA": lambda: latent([130, 3]),
    "MLA, native FP8": lambda: latent([130, 3], cache="fp8_native", heads=48),
    "MLA, 656 bytes": lambda: latent([130, 3], cache="fp8_flashmla"),
}


@on_other_targets
@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
def test_family(backend, problem):
    backend.check(PROBLEMS[problem]())


def test_sm_120a_feeds_mma_sync_by_tma():
    forms = OwnCase("sm_120a", PROBLEMS["causal"]()).run().forms
    assert {"mma.sync m16n8k16, 16-bit", "TMA load, swizzle 128"} <= forms


def test_sm_103a_finds_maxima_as_it_reads_scores():
    """The maximum of a full tile rises, and a NaN in one reaches its row."""
    arguments = PROBLEMS["causal"]()
    arguments["k"][:, 200] *= 40
    case = OwnCase("sm_103a", arguments)
    assert "tcgen05.ld.red, 32x32b" in case.run().forms
    assert ".target sm_103a" in case.ptx
    arguments["k"][:, 5] = np.nan
    assert np.isnan(Simulator("sm_103a").run(arguments)[0][:, 290]).all()


def test_sm_103a_needs_no_polynomial():
    spec = attnc.Attention(q_heads=1, kv_heads=1, mask=attnc.masks.causal())
    assert attnc.compile(spec, "sm_103a").report.schedule.polynomial_share == 0
