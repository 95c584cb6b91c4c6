"""Masks whose conditions are combined as words, and whose columns' values are shared among lanes."""

import numpy as np
import pytest

from attnc.commands.verify.variants import user_function

from ..support.backends import on_sm_80
from ..support.inputs import dense

QUERIES, KEYS = 140, 300
RANDOM = np.random.default_rng(0)
IDS = np.sort(RANDOM.integers(5, size=KEYS)).astype(np.int32)
STARTS = np.searchsorted(IDS, np.arange(5)).astype(np.int64)
LIMITS = RANDOM.choice([-(2**63), -(2**40), 3, 77, 130, 255, 2**32 + 9, 2**63 - 1], (2, KEYS))


def periodic():
    return lambda b, h, i, j: (
        (abs((i - 226) % 45 - (j - 226) % 45) < 7) | (i < 170) & (j < 9) | (j % 37 == 31)
    )


def documents(ids, starts):
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i - starts[ids[i]] >= j - starts[ids[j]])


def ranges(limits):
    return lambda b, h, i, j: (
        ((j >= limits[0, i]) & (j < limits[1, i]) & (i % 5 != 0)) | (i == j) ^ (j > i + 40)
    )


MASKS = {"periodic": (periodic,), "documents": (documents, IDS, STARTS), "ranges": (ranges, LIMITS)}


def masked(name):
    return dense(QUERIES, KEYS, heads=1) | {"mask": user_function(*MASKS[name])}


@pytest.mark.either_target
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "periodic")) for x in MASKS]
)
def test_each_pair_is_kept_or_hidden(backend, name):
    backend.check(masked(name))


@pytest.mark.slow
@on_sm_80
def test_on_sm_80(backend):
    backend.check(masked("periodic"))


@pytest.mark.slow
def test_gradients(backend):
    backend.check_gradients(masked("periodic"))
