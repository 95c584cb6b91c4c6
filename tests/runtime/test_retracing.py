"""A function is traced again only when it, or what it captured, has changed. It never gets a stale kernel."""

import functools
import math
import operator
import os
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc import _attention
from attnc._spec import Attention, trace_spec
from attnc.compiler.graph import fingerprint

from .probe_plan import qkv

WINDOW = 5
settings = ModuleType("settings")


@pytest.fixture
def calls(recorder, monkeypatch):
    """Calling it makes a call, checks its kernel against a new trace, and returns whether it traced."""
    traces, recall = [], _attention._recall
    monkeypatch.setattr(recall, "_trace", lambda spec: traces.append(1) or trace_spec(spec))
    kernel_for, kernels = recall.kernel_for, []
    monkeypatch.setattr(
        recall, "kernel_for", lambda *a, **k: kernels.append(kernel_for(*a, **k)) or kernels[-1]
    )

    def call(**functions):
        before = len(traces)
        attnc.attention(*qkv(), **functions)
        wanted = trace_spec(Attention(q_heads=4, kv_heads=2, head_dim=64, **functions))
        assert fingerprint(*kernels.pop()._trace.outputs) == fingerprint(*wanted.outputs)
        return len(traces) > before

    return call


def within(distance, reach=None):
    return distance < (reach or WINDOW)


class Layer:
    def __init__(self, reach):
        self.config = SimpleNamespace(reach=reach)

    def __call__(self, b, h, i, j):
        return i - j < self.config.reach

    @property
    def reach(self):
        return self.config.reach


def by_global(monkeypatch, reach):
    monkeypatch.setitem(globals(), "WINDOW", reach)
    return lambda b, h, i, j: i - j < WINDOW


def by_helper(monkeypatch, reach):
    by_global(monkeypatch, reach)
    return lambda b, h, i, j: all(n < WINDOW for n in range(2)) & within(i - j)


def by_default(monkeypatch, reach):
    monkeypatch.setattr(within, "__defaults__", (reach,))
    return lambda b, h, i, j: within(i - j)


def by_module(monkeypatch, reach):
    settings.reach = reach
    return lambda b, h, i, j: np.abs(i - j) < math.ceil(settings.reach)


def by_container(monkeypatch, reach, held={"reaches": [0]}):  # noqa: B006
    held["reaches"][0] = reach
    return lambda b, h, i, j: i - j < held.get("reaches")[0]


def by_attribute(monkeypatch, reach, layer=Layer(0)):  # noqa: B008
    layer.config.reach = reach
    return lambda b, h, i, j: i - j < layer.reach


def by_code(monkeypatch, reach, mask=lambda b, h, i, j: True):
    mask.__code__ = _compiled(reach).__code__
    return mask


@functools.cache
def _compiled(reach):
    return eval(f"lambda b, h, i, j: i - j < {reach}")


SEEN = {
    "closure": lambda _, reach: lambda b, h, i, j: i - j < reach,
    "inner": lambda _, reach: (
        lambda b, h, i, j: functools.reduce(operator.or_, (i - j == n for n in (0, reach)))
    ),
    "partial": lambda _, reach: functools.partial(lambda b, h, i, j, n: i - j < n, n=reach),
    "object": lambda _, reach: Layer(reach),
    "method": lambda _, reach: Layer(reach).__call__,
    "built_in": lambda _, reach: attnc.masks.all_of(attnc.masks.causal(), attnc.masks.prefix_lm(reach)),
    **{way.__name__: way for way in (by_global, by_helper, by_default, by_module, by_container)},
    **{way.__name__: way for way in (by_attribute, by_code)},
}


@pytest.mark.parametrize("way", SEEN)
def test_a_function_is_traced_when_what_it_reads_has_changed(calls, monkeypatch, way):
    traced = [calls(mask=SEEN[way](monkeypatch, reach)) for reach in (3, 3, 4, 4, 3)]
    assert traced == [True, False, True, False, False]


def test_equal_numbers_that_trace_differently_are_told_apart(calls):
    numbers = (1, 1.0, True, 0.0, -0.0, math.nan, np.float32(2), np.float32(3))
    for first_time in (True, False):
        assert {calls(score=lambda s, b, h, i, j, x=x: s + i * x) for x in numbers} == {first_time}


def by_environment(monkeypatch, reach):
    monkeypatch.setenv("REACH", str(reach))
    return lambda b, h, i, j: i - j < int(os.environ["REACH"])


def by_import(monkeypatch, reach):
    monkeypatch.setattr(math, "reach", reach, raising=False)

    def mask(b, h, i, j):
        from math import reach

        return i - j < reach

    return mask


def by_alias(monkeypatch, reach, layer=Layer(0)):  # noqa: B008
    layer.config.reach = reach
    return lambda b, h, i, j: i - j < getattr(layer.config if reach else layer, "reach")  # noqa: B009


def by_contents(monkeypatch, reach, array=np.zeros(1, int)):  # noqa: B008
    array[0] = reach
    return lambda b, h, i, j: i - j < int(array[0])


@pytest.mark.parametrize("way", [by_environment, by_import, by_alias, by_contents])
def test_what_cannot_be_followed_is_traced_at_every_call(calls, monkeypatch, way):
    assert all(calls(mask=way(monkeypatch, reach)) for reach in (3, 3, 4))


def test_a_function_that_changes_what_it_captured_runs_at_every_call(recorder):
    count, log = 0, []

    def counting(b, h, i, j):
        nonlocal count
        count += 1
        return i - j < count

    for mask in (counting, lambda b, h, i, j: log.append(1) or i - j < len(log)):
        for _ in range(3):
            attnc.attention(*qkv(), mask=mask)
    assert (count, len(log), len(recorder.problems)) == (3, 3, 3)


def test_new_arrays_need_no_trace_and_none_is_kept_alive(calls, recorder):
    for first_time in (True, False, False):
        ids, lengths = np.zeros(9 + first_time, np.int32), np.ones(2, np.int32)
        mask = attnc.masks.any_of(attnc.masks.document(ids), attnc.masks.prefix_lm(lengths))
        assert calls(mask=mask) == first_time
        assert (recorder.last.table0, recorder.last.table1) == (ids.ctypes.data, lengths.ctypes.data)
        alive = weakref.ref(ids)
        del ids, mask
        assert alive() is None
    assert calls(mask=attnc.masks.any_of(attnc.masks.document([0] * 9), attnc.masks.prefix_lm(lengths)))


def test_one_array_under_two_names_differs_from_two(calls, recorder):
    def mask_of(first, second):
        first, second = attnc.table(first), attnc.table(second)
        return lambda b, h, i, j: first[i] == second[j]

    one, other = np.zeros((2, 9), np.int32)
    assert calls(mask=mask_of(one, one)) and calls(mask=mask_of(one, other))
    assert not calls(mask=mask_of(other, one))
    assert (recorder.last.table0, recorder.last.table1) == (other.ctypes.data, one.ctypes.data)


def test_a_tensor_is_followed_unless_tracing_reads_its_contents(calls, recorder):
    torch = pytest.importorskip("torch")
    ids = torch.zeros(9, dtype=torch.int32)
    reading = (
        lambda b, h, i, j: i - j < ids[0].item(),
        lambda b, h, i, j: i - j < (3 if ids[0] else 4),
        lambda b, h, i, j: (ids + 1)[i] == j,
        lambda b, h, i, j: i - j < torch.tensor(3),
    )

    def indexing(b, h, i, j):
        return torch.where(ids[i] == ids[j], j < ids.shape[0], False)

    for first_time in (True, False):
        ids = ids + 1
        assert calls(mask=indexing) == first_time
        assert recorder.last.table0 == ids.data_ptr()
        assert all(calls(mask=mask) for mask in reading)
