"""Arrays that are not contiguous, not aligned, or very large."""

import numpy as np
import pytest

from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right
from ..support.inputs import dense

pytestmark = pytest.mark.either_target


@pytest.mark.memcheck
def test_slices_of_a_fused_qkv(backend):
    fused = np.concatenate(list(dense(90, 90, batch=2).values()), axis=2)
    backend.check({"q": fused[:, :, :2], "k": fused[:, :, 2:3], "v": fused[:, :, 3:]})


def test_heads_before_tokens(backend):
    arrays = dense(90, 140, batch=2, kv_heads=2)
    backend.check({name: x.swapaxes(1, 2).copy().swapaxes(1, 2) for name, x in arrays.items()})


@pytest.mark.parametrize("shared", [np.s_[:1], np.s_[:, :, :1]], ids=["batch", "heads"])
def test_broadcast_keys_and_values(backend, shared):
    arguments = dense(90, 140, batch=2, kv_heads=2)
    backend.check(arguments | {x: np.broadcast_to(arguments[x][shared], arguments[x].shape) for x in "kv"})


@pytest.mark.parametrize(
    "columns",
    [np.s_[8:72], np.s_[1:65], np.s_[0:128:2]],
    ids=["addressable", "misaligned", "strided-depth"],
)
def test_columns_of_wider_arrays(backend, columns):
    arguments = dense(90, 140)
    for name, array in arguments.items():
        wider = np.full((*array.shape[:-1], 136), np.nan, array.dtype)
        wider[..., columns] = array
        arguments[name] = wider[..., columns]
    backend.check(arguments)


@pytest.mark.memcheck
@pytest.mark.parametrize("first_column", [8, 3], ids=["addressable", "misaligned"])
def test_output_is_a_view(backend, first_column):
    arguments = dense(90, 140, batch=2)
    inside = np.s_[:, 1:91, 1:3, first_column : first_column + 64]
    memory = backend.put(np.full((2, 95, 4, 80), 77, arguments["q"].dtype))
    backend.call(arguments, out=memory[inside])
    memory = backend.get(memory)
    assert_right(expected_for(arguments), memory[inside])
    memory[inside] = 77
    assert (memory == 77).all()


def test_addresses_past_four_gibibytes(backend):
    """The second sequence lies 2^31 elements after the first. The memory between is never touched."""
    arguments = dense(70, 70, batch=2)
    memory = backend.empty((2, 2**31 // (6 * 64) + 1, 6, 64), arguments["q"].dtype)[:, :70]
    views = {"q": memory[:, :, 0:2], "k": memory[:, :, 2:3], "v": memory[:, :, 3:4], "out": memory[:, :, 4:6]}
    for name in "qkv":
        views[name][...] = backend.put(arguments[name])
    views["out"][...] = np.nan
    backend.call(views)
    assert_right(expected_for(arguments), backend.get(views["out"]))


def test_four_million_keys_under_a_window(backend):
    arguments, keys = dense(100, 400, mask="window"), 2**22
    expected = expected_for(arguments)
    for name in "kv":
        long = backend.empty((1, keys, 1, 64), arguments[name].dtype)
        long[:, -400:] = backend.put(arguments[name])
        long[:, -1000:-400] = 0
        arguments[name] = long
    backend.check(arguments, expected)
