"""Every value of every option meets every value of every other option in some case."""

import itertools
import random

import pytest

from attnc._verify.scenario import Scenario

from ..conftest import SEED
from ..support.inputs import fitted

OPTIONS = {
    "queries": ["one", "few", "many"],
    "ragged": [False, True],
    "page_size": [None, 1, 16, 48],
    "fp8_scales": [None, "tensor", "head"],
    "depth": [64, 80, 128, 256, 512],
    "dtype": ["bf16", "f16"],
    "group": [1, 3, 4],
    "mask": [None, "causal", "window", "tree", "user-documents"],
    "score": [None, "softcap", "bias"],
    "sinks": [False, True],
    "splits": ["auto", "three", "invariant"],
}
Q_LENS = {"one": [1, 1, 1], "few": [4, 0, 3], "many": [130, 1, 20]}
SPLITS = {"auto": {}, "three": {"num_splits": 3}, "invariant": {"batch_invariant": True}}


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def all_pairs():
    choices = [[(name, value) for value in values] for name, values in OPTIONS.items()]
    return [pair for a, b in itertools.combinations(choices, 2) for pair in itertools.product(a, b)]


def covering_cases():
    """Greedily take, of some random cases that hold one missing pair, the one that holds the most."""
    generator, missing, cases = random.Random(SEED), all_pairs(), []
    while missing:
        wanted = set(missing)
        candidates = [
            {name: generator.choice(values) for name, values in OPTIONS.items()} | dict(missing[0])
            for _ in range(60)
        ]
        cases.append(max(candidates, key=lambda case: len(pairs_in(case) & wanted)))
        covered = pairs_in(cases[-1])
        missing = [pair for pair in missing if pair not in covered]
    return cases


CASES = covering_cases()


def name_of(case):
    return "-".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)


def test_cases_cover_every_pair():
    assert set().union(*map(pairs_in, CASES)) == set(all_pairs())


@pytest.mark.sample(2)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_pairs(backend, case):
    fields = dict(case)
    q_lens, group, options = Q_LENS[fields.pop("queries")], fields.pop("group"), SPLITS[fields.pop("splits")]
    scenario = Scenario(q_lens, [290, 49, 128], heads=2 * group, kv_heads=2, **fields)
    backend.check(fitted(scenario) | options)
