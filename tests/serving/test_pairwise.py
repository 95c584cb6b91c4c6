"""Every value of every option meets every value of every other option in some case."""

import pytest

from attnc.commands.verify.scenario import Scenario

from ..support.inputs import fitted
from ..support.pairs import all_pairs, covering_cases, name_of, pairs_in

OPTIONS = {
    "queries": ["one", "few", "many"],
    "ragged": [False, True],  # otherwise padded, with q_lens
    "page_size": [None, 1, 16, 48],
    "fp8_scales": [None, "tensor", "head"],
    "depth": [64, 80, 128, 256, 512],
    "dtype": ["bf16", "f16", "f32", "e4m3"],
    "out_dtype": [None, "f16", "f32"],
    "group": [1, 3, 4],
    "mask": [None, "causal", "window", "tree", "user-documents"],
    "score": [None, "softcap", "bias"],
    "sinks": [False, True],
    "splits": ["auto", "three", "invariant"],
}
# The refused mixtures of types: FP32 queries with an FP8 cache, and FP8 queries without one.
REFUSED = {
    (("fp8_scales", scales), ("dtype", dtype))
    for scales, dtype in (("tensor", "f32"), ("head", "f32"), (None, "e4m3"))
}
Q_LENS = {"one": [1, 1, 1], "few": [4, 0, 3], "many": [130, 1, 20]}
SPLITS = {"auto": {}, "three": {"num_splits": 3}, "invariant": {"batch_invariant": True}}


CASES = covering_cases(OPTIONS, REFUSED)


def test_cases_cover_every_pair():
    assert set().union(*map(pairs_in, CASES)) == set(all_pairs(OPTIONS, REFUSED))


def check(backend, case):
    fields = dict(case)
    q_lens, group, options = Q_LENS[fields.pop("queries")], fields.pop("group"), SPLITS[fields.pop("splits")]
    scenario = Scenario(q_lens, [290, 49, 128], heads=2 * group, kv_heads=2, **fields)
    backend.check(fitted(scenario) | options)


@pytest.mark.sample(2)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_pairs(backend, case):
    check(backend, case)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(("sm_80", case) for case in CASES),
        *(
            pytest.param("gpu-sm_80", case, marks=pytest.mark.gpu)
            for case in CASES
            if case["queries"] != "many"
        ),
    ],
    indirect=["backend"],
    ids=lambda value: value if isinstance(value, str) else name_of(value),
)
def test_pairs_on_sm_80(backend, case):
    check(backend, case)
