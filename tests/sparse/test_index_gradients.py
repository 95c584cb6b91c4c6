"""Gradients through lists of tokens. They have holes, repeats and wild entries, and unlisted rows are NaN."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.latent_scenario import LatentScenario
from attnc.commands.verify.variants import learned

from ..support.backends import assert_same_bits, on_sm_80

SMALL = {"depth": 128, "v_depth": 64, "page_size": 4, "indices": "slots", "listed": 40}
SPEC = {"heads": 16, "head_dim": 128, "v_head_dim": 64, "page_size": 4, "indices": "slots", "max_q_len": None}


def listed(q_lens=(2, 2), **fields):
    return LatentScenario(q_lens, [14, 9], **SMALL | fields).arguments()


@pytest.mark.either_target
@pytest.mark.memcheck
def test_gradients_go_only_to_listed_tokens(backend):
    arguments = listed((1, 1), depth=32, v_depth=16)
    found = backend.check_gradients(arguments, through_lse=True)
    is_unlisted = np.isnan(arguments["kv_cache"].astype(np.float32)).all(-1)
    assert is_unlisted.any() and not found["kv_cache"][is_unlisted].any()


@pytest.mark.slow
def test_lists_that_name_nothing(backend):
    arguments = listed()
    for nothing in (np.full_like(arguments["indices"], -1), arguments["indices"][..., :0]):
        found = backend.check_gradients(arguments | {"indices": nothing})
        assert not any(gradient.any() for gradient in found.values())


CASES = {
    "two caches": {"extra_page_size": 5, "sinks": True, "index_lens": True, "heads": 3, "cache": "f16"},
    "positions": {
        "indices": "positions",
        "mask": "causal",
        "score": "alibi",
        "ragged": True,
        "q_lens": (3, 1),
    },
    "many heads": {"heads": 70, "q_lens": (1, 1), "depth": 96, "v_depth": 48, "score": "relative"},
    "deepseek": {"depth": 576, "v_depth": 512, "heads": 64, "q_lens": (1, 1), "listed": 20},
    "no rotary part": {"depth": 64, "v_depth": 64, "kv_offset": [3, 8], "spread": "sharp"},
}


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("name", CASES)
def test_with_other_options(backend, name):
    backend.check_gradients(listed(**CASES[name]))


@pytest.mark.slow
@on_sm_80
def test_on_sm_80(backend):
    backend.check_gradients(listed())


@pytest.mark.slow
def test_a_table_that_is_read_by_key(backend):
    def write(bias):
        return lambda s, b, h, i, j: s + bias[j % 7]

    score = learned(write, write, bias=np.linspace(-1, 1, 7, dtype=np.float32))
    backend.check_gradients(listed() | {"score": score}, wanted=["bias"])


@pytest.mark.slow
def test_deterministic_gradients_of_a_cache_with_an_axis_of_heads(backend):
    arguments = listed()
    arguments["kv_cache"] = arguments["kv_cache"][:, :, None]
    first, second = (
        backend.check_gradients(arguments, wanted=["kv_cache"], deterministic=True) for _ in range(2)
    )
    assert_same_bits(first["kv_cache"], second["kv_cache"])


@pytest.mark.slow
def test_a_bundle_has_them(backend, tmp_path):
    attnc.compile(attnc.MLADecode(**SPEC, backward=True), backend.target).save(tmp_path / "bundle")
    backend.check_gradients(listed(), attnc.load(tmp_path / "bundle"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"indices": None}, "a paged cache has no gradients; .* with indices"),
        ({"cache": "fp8"}, r"kv_cache is quantized \(e4m3\)"),
        ({"program": lambda q, k, v, at: attnc.lang.softmax(q @ (k * k).T) @ v}, "computes on the rows"),
        ({"program": lambda q, k, v, at: (q @ k.T + k.sum(-1, keepdims=True).T) @ v}, "computes on the rows"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(attnc.MLADecode(**SPEC | fields, backward=True))
