"""JAX and CuPy arrays. The other GPU tests use PyTorch's."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import expected_for, placed

from ..support.backends import assert_right
from ..support.inputs import dense

pytestmark = pytest.mark.gpu


def call(arguments, put, **options):
    rest = placed(arguments, put)
    return attnc.attention(rest.pop("q"), rest.pop("k"), rest.pop("v"), **rest, **options, return_lse=True)


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for CUDA")
    arguments = dense(200, 330, batch=2, depth=128, mask="user-documents", score="alibi", sinks=True)
    out, lse = call(arguments, jax.numpy.asarray)
    assert isinstance(out, jax.Array) and isinstance(lse, jax.Array)
    assert out.dtype == jax.numpy.bfloat16 and {device.platform for device in out.devices()} == {"gpu"}
    assert_right(expected_for(arguments), np.asarray(out), np.asarray(lse))


def test_cupy():
    cupy = pytest.importorskip("cupy")
    arguments = dense(300, 430, depth=128, dtype="f16")
    out, lse = call(arguments, cupy.asarray)
    assert isinstance(out, cupy.ndarray) and isinstance(lse, cupy.ndarray) and out.dtype == np.float16
    assert_right(expected_for(arguments), out.get(), lse.get())


def test_cupy_current_stream(gpu):
    cupy = pytest.importorskip("cupy")
    arguments = dense(300, 430, depth=128, dtype="f16")
    q, k, v = (cupy.asarray(arguments[name]) for name in "qkv")
    late_q = cupy.zeros_like(q)
    attnc.attention(late_q, k, v)
    cupy.copyto(cupy.empty_like(q), q)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with gpu.torch.cuda.stream(gpu.torch.cuda.ExternalStream(stream.ptr)):
            gpu.stall()
        cupy.copyto(late_q, q)
        out = attnc.attention(late_q, k, v).get()
    assert_right(expected_for(arguments), out)


def test_host_and_device_arrays_do_not_mix(gpu):
    q, k, v = (gpu.put(array) for array in dense(70, 90).values())
    with pytest.raises(attnc.Error, match=r"\bv\b"):
        attnc.attention(q, k, v.cpu())
