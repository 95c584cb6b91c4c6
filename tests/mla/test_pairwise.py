"""Every value of every option of MLA decode meets every value of every other option in some case."""

import pytest

from attnc._verify.latent_scenario import LatentScenario

from ..support.inputs import fitted
from ..support.pairs import all_pairs, covering_cases, name_of, pairs_in

OPTIONS = {
    "cache": ["bf16", "fp8", "fp8_native", "fp8_block64", "fp8_token", "fp8_flashmla"],
    "heads": [5, 48, 128],
    "queries": ["one", "three", "ragged"],
    "page_size": [1, 5, 64],
    "mask": [None, "window", "tree"],
    "score": [None, "softcap", "bias"],
    "sinks": [False, True],
    "splits": ["one", "three", "invariant"],
}
Q_LENS = {"one": [1, 1, 1], "three": [3, 3, 3], "ragged": [2, 0, 8]}
SPLITS = {"one": {"num_splits": 1}, "three": {"num_splits": 3}, "invariant": {"batch_invariant": True}}
CASES = covering_cases(OPTIONS)


def test_cases_cover_every_pair():
    assert set().union(*map(pairs_in, CASES)) == set(all_pairs(OPTIONS))


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_pairs(backend, case):
    fields = dict(case)
    queries, options = fields.pop("queries"), SPLITS[fields.pop("splits")]
    scenario = LatentScenario(Q_LENS[queries], [200, 49, 64], ragged=queries == "ragged", **fields)
    backend.check(fitted(scenario) | options)
