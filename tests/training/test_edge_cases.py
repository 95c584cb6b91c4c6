"""Inputs that broke other libraries' backward passes. All but the last tests share one kernel."""

import numpy as np
import pytest

from attnc.commands.selftest.random_calls.views import VIEWS, viewed
from attnc.commands.verify.gradients import random_gradients

from ..support.inputs import sequences

pytestmark = pytest.mark.either_target


def causal(q_lens, kv_lens, **fields):
    return sequences(q_lens, kv_lens, mask="causal", **fields)


def changed(arguments, change):
    return arguments | {
        name: change(arguments[name].astype(np.float32)).astype(arguments[name].dtype) for name in "qkv"
    }


def test_one_key(backend):
    backend.check_gradients(causal([70], [1], q_offset=0))


def test_a_large_common_mean(backend):
    """Real activations have one. Delta is then most of dP, and a wrong one shows."""
    random = np.random.default_rng(0)
    backend.check_gradients(changed(causal([70] * 2, [90] * 2), lambda x: x + random.uniform(1, 3, 64)))


def test_rows_with_no_key_and_keys_with_no_query(backend):
    found = backend.check_gradients(
        causal([150, 150], [140, 140], q_offset=[-135, 200], kv_offset=[0, 400]), through_lse=True
    )
    assert found["q"][0, 135:].any() and not found["q"][0, :135].any() and not found["q"][1].any()
    for name in "kv":
        assert found[name][0, :15].any() and not found[name][0, 15:].any() and not found[name][1].any()


def test_padding_holds_nan(backend):
    """So do its rows of d_out and d_lse."""
    found = backend.check_gradients(causal([70, 0, 9], [65, 30, 0]), through_lse=True)
    assert not found["q"][0, 70:].any() and not found["k"][0, 65:].any()
    assert not any(gradient[1:].any() for gradient in found.values())


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 40), (40, 0)])
def test_no_queries_or_no_keys(backend, q_len, kv_len):
    found = backend.check_gradients(causal([q_len], [kv_len]))
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.sample(1)
@pytest.mark.parametrize("way", [*VIEWS, "one number", "one row", "one sequence"])
def test_d_out_is_a_view(backend, way):
    arguments = causal([40] * 2, [50] * 2)
    (d_out,) = random_gradients([arguments["q"]], arguments["q"])
    repeated = {"one number": d_out[:1, :1, :1, :1], "one row": d_out[:, :1], "one sequence": d_out[:1]}
    d_out = viewed(d_out, way) if way in VIEWS else np.broadcast_to(repeated[way], d_out.shape)
    backend.check_gradients(arguments, d_outs=[d_out])


def test_a_dirty_workspace(backend):
    """It holds NaN at first, and then what a longer call left."""
    workspace = backend.put(np.full(1 << 22, 0xFF, np.uint8))
    for q_len in (130, 40):
        backend.check_gradients(causal([q_len], [70]), workspace=workspace)


@pytest.mark.slow
@pytest.mark.parametrize("kv_len", [1, 17, 130])
def test_large_fp16_inputs(backend, kv_len):
    """An LSE may be far below 0, and then the weights past the last key overflow unless they are masked."""
    arguments = sequences([76, 34], [kv_len] * 2, dtype="f16", ragged=True)
    backend.check_gradients(changed(arguments, lambda x: 3 * x))


@pytest.mark.slow
@pytest.mark.sample(1, divided=True)
@pytest.mark.parametrize("wanted", [["q"], ["k"], ["v"], ["sinks"], ["slopes"], ["k", "sinks"]], ids="+".join)
def test_only_some_gradients(backend, wanted):
    backend.check_gradients(causal([70], [90], score="alibi", sinks=True), wanted=wanted)


@pytest.mark.slow
def test_a_far_sink_and_sharp_scores(backend):
    arguments = causal([70], [200], score="alibi", sinks=True, spread="sharp")
    backend.check_gradients(arguments | {"sinks": np.float32([-200, 12])}, through_lse=True)
