"""Combining results over disjoint sets of keys."""

import attnc
from attnc._verify.scenario import expected_for

from ..support.backends import assert_right
from ..support.inputs import dense


def test_merge_of_shards_is_the_whole(backend):
    whole = dense(3, 300, mask="causal", sinks=True)
    parts = [
        backend.call(
            {"q": whole["q"], "k": whole["k"][:, keys], "v": whole["v"][:, keys], "mask": whole["mask"]},
            q_offset=297,
            kv_offset=keys.start,
            return_lse=True,
        )
        for keys in (slice(0, 170), slice(170, 299), slice(299, 300))
    ]
    out, lse = attnc.merge(*map(list, zip(*parts)), sinks=backend.put(whole["sinks"]))
    assert_right(expected_for(whole), backend.get(out), backend.get(lse))
