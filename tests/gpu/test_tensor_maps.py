"""The real driver encodes the tensor maps of the sm_100a launch plans. Any supported GPU can do that."""

import numpy as np
import pytest

import attnc
from attnc.commands.verify.scenario import placed
from attnc.kernels.latent import FORMATS
from attnc.runtime.driver import open_gpu
from attnc.runtime.plan import TensorMap

from ..support.inputs import dense, latent, sequences

pytestmark = pytest.mark.gpu


def each(change, arguments, names="qkv"):
    return arguments | {name: change(arguments[name]) for name in names}


DENSE = {
    "depth-128": lambda: dense(300, 430, depth=128, mask="causal"),
    "depth-8": lambda: dense(300, 430, depth=8),
    "depth-72": lambda: dense(300, 430, depth=72, dtype="f16"),
    "depth-192-128": lambda: dense(300, 430, depth=192, v_depth=128),
    "depth-256": lambda: dense(300, 430, depth=256),
    "depth-512": lambda: dense(300, 430, depth=512),
    "groups-of-7": lambda: dense(70, 430, heads=14, kv_heads=2),
    "one-key": lambda: dense(300, 1),
    "no-keys": lambda: dense(300, 0),
    "heads-first": lambda: each(lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2), dense(300, 430, batch=2)),
    "broadcast": lambda: each(lambda x: np.broadcast_to(x[:1], x.shape), dense(300, 430, batch=2), "kv"),
}
SERVING = {
    "ragged": lambda: sequences([300, 7], [430, 0], ragged=True),
    "pages-of-16": lambda: sequences([300, 300], [430, 17], page_size=16),
    "pages-of-8": lambda: sequences([300, 300], [430, 17], page_size=8),
    "pages-of-1024": lambda: sequences([300, 300], [430, 17], page_size=1024),
    "decode": lambda: sequences([1, 1], [4300, 17], heads=8, depth=128, page_size=16) | {"num_splits": 3},
    "decode-fp8": lambda: sequences([1, 1], [430, 17], heads=8, depth=128, page_size=16, fp8_scales="head"),
}
LATENT = {
    **{cache: {"cache": cache} for cache in FORMATS},
    "128-heads": {"heads": 128},
    "pages-of-16": {"heads": 5, "page_size": 16},
    "656-bytes-pages-of-16": {"cache": "fp8_flashmla", "page_size": 16},
}


def encoded_maps(gpu, arguments):
    rest = placed(arguments, gpu.put)
    q, k, v = (rest.pop(name) for name in "qkv")
    spec = attnc.Attention(
        q_heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_dim=q.shape[-1],
        v_head_dim=v.shape[-1],
        dtype=q.dtype,
        kv_dtype=k.dtype,
        page_size=k.shape[1] if "page_table" in rest else None,
        ragged="cu_seqlens_q" in rest,
        mask=rest.pop("mask", None),
    )
    return maps_in(attnc.compile(spec, target="sm_100a")._rehearse(q, k, v, **rest))


def maps_in(launches):
    return [
        data
        for packed in launches
        for parameter, data in zip(packed.launch.parameters, packed.parameters, strict=True)
        if isinstance(parameter, TensorMap)
    ]


@pytest.mark.parametrize("name", DENSE | SERVING)
def test_driver_accepts_every_map(gpu, name):
    maps = encoded_maps(gpu, (DENSE | SERVING)[name]())
    assert maps and all(len(data) == 128 and any(data) for data in maps)


@pytest.mark.parametrize("name", LATENT)
def test_driver_accepts_every_mla_map(gpu, name):
    rest = placed(latent([430, 17], **LATENT[name]), gpu.put)
    spec = attnc.MLADecode(
        heads=rest["q"].shape[-2],
        page_size=rest["kv_cache"].shape[1],
        cache=rest.pop("cache"),
        mask=rest.pop("mask"),
        sinks=True,
    )
    maps = maps_in(attnc.compile(spec, target="sm_100a")._rehearse(**rest))
    assert maps and all(len(data) == 128 and any(data) for data in maps)


def test_driver_refuses_a_box_wider_than_its_swizzle(gpu):
    address = gpu.empty((256, 256), np.float16).data_ptr()
    encode = open_gpu(0).encode_tensor_map
    assert any(encode(address, 2, (256, 256), (512,), (64, 64), 128))
    with pytest.raises(attnc.Error, match="tensor map"):
        encode(address, 2, (256, 256), (512,), (128, 64), 128)
