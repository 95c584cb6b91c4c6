"""Each refusal of MLA decode names its argument, before any launch."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import placed
from attnc.runtime.simulation import simulating

from ..support.inputs import latent

# The cache's format, an argument, what it becomes, and the message.
CASES = [
    ("bf16", "q", lambda q: q[..., :512], r"kv_cache is .*bf16\[pages, 64, 512\]"),
    ("bf16", "q", lambda q: q[0], "q is .*cu_seqlens_q"),
    ("bf16", "q", lambda q: q.astype(np.float32), "q is f32.*bf16"),
    ("bf16", "q", lambda q: q.repeat(9, 2), "heads is 144.*128"),
    ("bf16", "kv_cache", lambda rows: rows[0], "kv_cache is .*pages, page_size"),
    ("bf16", "kv_cache", lambda rows: rows[..., :512], r"kv_cache is .*bf16\[pages, 64, 576\]"),
    ("bf16", "kv_cache", lambda rows: None, "kv_cache cannot be used"),
    ("bf16", "cache", lambda _: "fp4", "cache is 'fp4'.*fp8_native"),
    ("bf16", "cache", lambda _: ["bf16"], r"cache is \['bf16'\]"),
    ("bf16", "cache", lambda _: "fp8_flashmla", r"kv_cache is .*u8\[pages, 64, 656\]"),
    ("bf16", "scale", lambda _: None, "scale is None"),
    ("bf16", "page_table", lambda _: None, "page_table is None"),
    ("bf16", "page_table", lambda table: table[:1], r"page_table is .*\[2, max_pages\]"),
    ("bf16", "page_table", lambda table: table * 0 + 99, r"page_table\[0, 0\] is 99; kv_cache has 5 pages"),
    ("bf16", "kv_lens", lambda _: None, "kv_lens is None"),
    ("bf16", "kv_lens", lambda lengths: lengths + 1000, r"kv_lens\[0\] is 1070"),
    ("bf16", "kv_scale", lambda _: 2.0, "kv_scale was given.*no scales"),
    ("bf16", "q_scale", lambda _: 2.0, "q_scale is for an e4m3 q"),
    ("bf16", "target", lambda _: "sm_70", "target is .sm_70.*sm_90a"),
    ("fp8", "kv_scale", lambda _: float("nan"), "kv_scale is nan"),
    ("fp8", "kv_scale", lambda _: np.ones(3, np.float32), r"kv_scale is f32\[3\]"),
    ("fp8_native", "cache", lambda _: "fp8", "q is e4m3.*bf16"),
    ("fp8_block64", "kv_scale", lambda _: None, r"kv_scale is None.*f32\[5, 64, 9\]"),
    ("fp8_block64", "kv_scale", lambda scales: scales[..., :5], r"kv_scale is f32\[5, 64, 5\]"),
    ("fp8_token", "kv_scale", lambda _: 0.5, r"kv_scale is 0.5.*f32\[5, 64, 1\]"),
    ("fp8_token", "kv_scale", lambda scales: scales.astype(np.float16), "kv_scale is f16"),
    ("fp8_flashmla", "kv_scale", lambda _: 0.5, "kv_scale was given.*its own scales"),
]


def assert_refused(arguments, message):
    with simulating() as launches, pytest.raises(attnc.Error, match=message):
        attnc.mla_decode(**placed(arguments, np.asarray))
    assert not launches


@pytest.mark.parametrize(("cache", "name", "change", "message"), CASES)
def test_bad_argument(cache, name, change, message):
    arguments = latent([70, 3], cache=cache)
    assert_refused(arguments | {name: change(arguments.get(name))}, message)


def test_arrays_of_no_format():
    arguments = latent([70, 3], cache="fp8_block64") | {"cache": None}
    assert_refused(arguments | {"kv_cache": arguments["kv_cache"][..., :528]}, "kv_cache is .*640 or 656")
    assert_refused(arguments | {"kv_scale": arguments["kv_scale"][..., :4]}, "kv_scale is .*18, 9 or 5")


@pytest.mark.parametrize(
    ("name", "value"), [("heads", 0), ("heads", 129), ("page_size", None), ("cache", "e5m2"), ("mask", 1)]
)
def test_bad_spec(name, value):
    with pytest.raises(attnc.Error, match=f"^{name} is"):
        attnc.MLADecode(**{name: value})
