"""Seeded cases in which every value of every option meets every value of every other option."""

import itertools
import random

from ..conftest import SEED


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def all_pairs(options, refused=frozenset()):
    choices = [[(name, value) for value in values] for name, values in options.items()]
    pairs = [pair for a, b in itertools.combinations(choices, 2) for pair in itertools.product(a, b)]
    return [pair for pair in pairs if pair not in refused]


def covering_cases(options, refused=frozenset()):
    """Greedily take, of some random cases that hold one missing pair, the one that holds the most."""
    generator, missing, cases = random.Random(SEED), all_pairs(options, refused), []
    while missing:
        wanted = set(missing)
        candidates = [
            {name: generator.choice(values) for name, values in options.items()} | dict(missing[0])
            for _ in range(100)
        ]
        candidates = [case for case in candidates if not pairs_in(case) & refused]
        cases.append(max(candidates, key=lambda case: len(pairs_in(case) & wanted)))
        covered = pairs_in(cases[-1])
        missing = [pair for pair in missing if pair not in covered]
    return cases


def name_of(case):
    return "-".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)
