"""Every value of every option of MLA decode meets every value of every other option in some case."""

import pytest

from attnc.commands.verify.latent_scenario import LatentScenario

from ..support.inputs import fitted
from ..support.pairs import all_pairs, covering_cases, name_of, pairs_in

OPTIONS = {
    "cache": ["bf16", "fp8", "fp8_native", "fp8_block64", "fp8_token", "fp8_flashmla"],
    "heads": [5, 48, 128],
    "queries": ["one", "several", "ragged"],
    "page_size": [1, 5, 64],
    "mask": [None, "window", "tree"],
    "score": [None, "softcap", "bias"],
    "sinks": [False, True],
    "splits": ["one", "three", "invariant"],
}
Q_LENS = {"one": [1, 1, 1], "several": [3, 3, 3], "ragged": [2, 0, 8]}
SIMULATED_Q_LENS = {"one": [1, 1], "several": [2], "ragged": [2, 0, 1]}  # each row takes a while
SPLITS = {"one": {"num_splits": 1}, "three": {"num_splits": 3}, "invariant": {"batch_invariant": True}}
CASES = covering_cases(OPTIONS)


def test_cases_cover_every_pair():
    assert set().union(*map(pairs_in, CASES)) == set(all_pairs(OPTIONS))


@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_pairs(backend, case):
    fields = dict(case)
    queries, options = fields.pop("queries"), SPLITS[fields.pop("splits")]
    q_lens = (Q_LENS if backend.on_gpu else SIMULATED_Q_LENS)[queries]
    scenario = LatentScenario(q_lens, [200, 49, 64][: len(q_lens)], ragged=queries == "ragged", **fields)
    backend.check(fitted(scenario) | options)
