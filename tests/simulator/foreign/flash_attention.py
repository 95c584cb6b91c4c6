"""FlashAttention-4's forward kernels for Blackwell, with their parameters packed as its launcher does."""

import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from attnc.simulator import Memory, encode_tensor_map

from .case import Case, aligned, attention_reference, output_array, random_array

PYTHON = os.environ.get("ATTNC_FA4_PYTHON", sys.executable)
VERSION = "4.0.0b36"
SHARED_BYTES = 232_448
OMISSIONS = ("tcgen05_fence", "tcgen05_wait_ld", "producer_tail")
PREFILL_ROLES = {
    "softmax": range(8),
    "correction": range(8, 12),
    "mma": range(12, 13),
    "store": range(13, 14),
    "load": range(14, 15),
}


@cache
def generated_ptx(variant):
    probe = "import importlib.metadata as m; print(m.version('flash-attn-4'))"
    if subprocess.run([PYTHON, "-c", probe], capture_output=True, text=True).stdout.strip() != VERSION:
        pytest.skip(f"needs flash-attn-4=={VERSION}, here or in the Python that ATTNC_FA4_PYTHON names")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_name("flash_attention_ptx.py")
        subprocess.run([PYTHON, script, variant, folder], check=True, cwd=folder)
        (path,) = Path(folder).glob("*.ptx")
        return path.read_text().rstrip("\0")


def make_case(variant, memory, known, **options):
    """`known` maps positions to the leading bytes of parameters. The kernels read none of the rest."""
    ptx = generated_ptx(variant)
    declared = re.findall(r"^\s*\.param .*\.[buf](\d+) \w+(?:\[(\d+)\])?", ptx, re.MULTILINE)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    params = [known.get(position, b"").ljust(size, b"\0") for position, size in enumerate(sizes)]
    options = {"params": params, "shared_bytes": SHARED_BYTES, "omissions": OMISSIONS, **options}
    return Case(ptx, re.search(r"\.entry (\w+)", ptx)[1], memory, options)


def tensor_map(memory, array, rows, columns=64, axes=(3, 1, 2, 0)):
    return encode_tensor_map(
        address=memory.add(array),
        element_bytes=2,
        dims=[array.shape[axis] for axis in axes],
        strides=[array.strides[axis] for axis in axes[1:]],
        box=(columns, rows, 1, 1),
        swizzle=2 * columns,
    )


def int32(value):
    return struct.pack("i", value)


def divider(first, divisor):
    """Four parameters that divide by multiplying: two shifts, the multiplier and the divisor."""
    bits = (divisor - 1).bit_length()
    multiplier = 2**32 * (2**bits - divisor) // divisor + 1
    values = [bytes([min(bits, 1)]), bytes([max(bits - 1, 0)]), struct.pack("I", multiplier), int32(divisor)]
    return dict(enumerate(values, first))


def prefill(variant, tokens, heads, key_rows, schedule, **options):
    q, k, v = (random_array((1, tokens, heads, 128), bfloat16, seed) for seed in (1, 2, 3))
    # Later keys score higher, so that the running maximum jumps and O is rescaled in tensor memory.
    k = aligned((k * np.linspace(0.2, 6, tokens)[:, None, None]).astype(bfloat16))
    out, memory, scale = output_array(q.shape, bfloat16), Memory(), 128**-0.5
    maps = [
        tensor_map(memory, array, rows) for array, rows in ((q, 128), (k, key_rows), (v, 128), (out, 128))
    ]
    known = {0: int32(tokens), 1: int32(tokens), **dict(enumerate(maps, 4)), **schedule}
    known[8] = struct.pack("f", scale * math.log2(math.e))
    expected = attention_reference(*(array.swapaxes(1, 2) for array in (q, k, v)), scale, variant == "causal")
    case = make_case(variant, memory, known, block=(512, 1, 1), roles=PREFILL_ROLES, **options)
    return case.expecting(out, expected.swapaxes(1, 2), 8e-3)


def causal(tokens=488, heads=2):
    blocks = -(-tokens // 256)
    schedule = {11: int32(blocks * heads), 12: int32(blocks), 13: int32(1), 18: int32(heads)}
    schedule |= divider(19, blocks) | divider(23, 1) | divider(27, 1) | divider(31, heads)
    return prefill("causal", tokens, heads, 128, schedule, grid=(blocks * heads, 1, 1))


def pair(tokens=488, heads=2):
    """Not causal. One persistent pair of CTAs takes every tile."""
    blocks = -(-tokens // 512)
    schedule = {13: int32(blocks * heads)} | divider(14, blocks) | divider(18, heads)
    return prefill("pair", tokens, heads, 64, schedule, grid=(2, 1, 1), cluster=(2, 1, 1))


def mla(keys=300):
    q, q_latent = random_array((1, 1, 64, 64), bfloat16, 1), random_array((1, 1, 64, 512), bfloat16, 2)
    k, latent = random_array((1, keys, 1, 64), bfloat16, 3), random_array((1, keys, 1, 512), bfloat16, 4)
    out, memory, scale, heads_first = output_array(q_latent.shape, bfloat16), Memory(), 0.1, (3, 2, 1, 0)
    known = {
        0: struct.pack("Qi", 0, 1),
        1: struct.pack("Qi", 0, keys),
        2: struct.pack("Q4i4q", memory.add(out), 1, 512, 1, 1, 512, *[64 * 512] * 3),
        3: tensor_map(memory, q, 64, 32, heads_first),
        4: tensor_map(memory, q_latent, 64, 64, heads_first),
        5: tensor_map(memory, k, 64, 32),
        6: tensor_map(memory, latent, 64),
        12: struct.pack("f", scale * math.log2(math.e)),
    }
    whole_q, whole_k = np.concatenate([q, q_latent], -1), np.concatenate([k, latent], -1)
    expected = attention_reference(whole_q, whole_k.swapaxes(1, 2), latent.swapaxes(1, 2), scale, False)
    return make_case("mla", memory, known, grid=(1, 1, 1), block=(384, 1, 1)).expecting(out, expected, 8e-3)


BUILDERS = {"fa4-causal": causal, "fa4-pair": pair, "fa4-mla": mla}
