"""Triton kernels. Triton picks the layouts, descriptors and barriers."""

import math
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from ml_dtypes import bfloat16, float8_e4m3fn
from triton.language.extra import libdevice
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from .case import aligned, attention_reference, output_array, random_array
from .triton_launcher import Tiled, build

# When Triton specializes warps, its loader exits without waiting for the MMAs' last commits.
UNDRAINED = {False: (), True: ("producer_tail",)}


@triton.jit
def matmul_kernel(
    a,
    b,
    c,
    depth,
    STEP: tl.constexpr,
    A_K_MAJOR: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):
    row = tl.program_id(0) * c.block_shape[0]
    total = tl.zeros(c.block_shape, tl.float32)
    for k in tl.range(0, depth, STEP, warp_specialize=SPECIALIZE):
        left = a.load([row, k]) if A_K_MAJOR else a.load([k, row]).T
        right = b.load([0, k]).T if B_K_MAJOR else b.load([k, 0])
        total = tl.dot(left, right, total)
    c.store([row, 0], total)


def matmul(arch, dtype=bfloat16, m=128, n=128, step=64, a_major="K", b_major="K", specialize=False):
    """Two row tiles and five steps, the last of each cut short so that TMA fills and clips."""
    rows, depth = 2 * m - 16, 5 * step - 16
    a = random_array((rows, depth) if a_major == "K" else (depth, rows), dtype, 1)
    b = random_array((n, depth) if b_major == "K" else (depth, n), dtype, 2)
    if arch == 90 and dtype == float8_e4m3fn:  # halves add up exactly in the 14 bits that Hopper keeps
        a[...], b[...] = (np.round(x.astype(np.float32) * 2) / 2 for x in (a, b))
    c = output_array((rows, n), np.float32)
    tiles = [
        Tiled(a, (m, step) if a_major == "K" else (step, m)),
        Tiled(b, (n, step) if b_major == "K" else (step, n)),
        Tiled(c, (m, n)),
    ]
    constants = {
        "STEP": step,
        "A_K_MAJOR": a_major == "K",
        "B_K_MAJOR": b_major == "K",
        "SPECIALIZE": specialize,
    }
    left, right = (a if a_major == "K" else a.T), (b.T if b_major == "K" else b)
    expected = left.astype(np.float64) @ right.astype(np.float64)
    case = build(
        matmul_kernel, arch, [*tiles, depth], constants, grid=(2, 1, 1), omissions=UNDRAINED[specialize]
    )
    return case.expecting(c, expected, 2e-3 if dtype == np.float32 else 1e-5)


@triton.jit
def pointer_matmul_kernel(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    rows, columns, steps = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, STEP)
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, STEP):
        left = tl.load(a + rows * depth + k + steps[None, :], k + steps[None, :] < depth, 0.0)
        right = tl.load(b + (k + steps[:, None]) * N + columns, k + steps[:, None] < depth, 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total)


def pointer_matmul(arch, dtype=bfloat16, m=64, n=64):
    """Loads by `cp.async`. Fewer than 64 rows make Triton use `mma.sync`."""
    depth = 272
    a, b = random_array((m, depth), dtype, 1), random_array((depth, n), dtype, 2)
    c = output_array((m, n), np.float32)
    case = build(pointer_matmul_kernel, arch, [a, b, c, depth], {"M": m, "N": n, "STEP": 64})
    return case.expecting(
        c, a.astype(np.float64) @ b.astype(np.float64), 2e-3 if dtype == np.float32 else 1e-5
    )


@triton.jit
def attention_kernel(q, k, v, out, scale, SPECIALIZE: tl.constexpr):
    M: tl.constexpr = q.block_shape[1]
    N: tl.constexpr = k.block_shape[1]
    D: tl.constexpr = q.block_shape[2]
    first, head = tl.program_id(0) * M, tl.program_id(1)
    queries = q.load([head, first, 0]).reshape(M, D)
    peak = tl.full((M,), float("-inf"), tl.float32)
    mass = tl.zeros((M,), tl.float32)
    total = tl.zeros((M, D), tl.float32)
    for start in tl.range(0, first + M, N, warp_specialize=SPECIALIZE):
        scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, D).T) * (scale * 1.44269504)
        visible = start + tl.arange(0, N)[None, :] <= first + tl.arange(0, M)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(
            weights.to(queries.dtype), v.load([head, start, 0]).reshape(N, D), total * decay[:, None]
        )
        peak = new_peak
    out.store([head, first, 0], (total / mass[:, None]).to(out.dtype).reshape(1, M, D))


def attention(arch, dtype=bfloat16, m=128, tokens=256, heads=1, depth=64, specialize=False, **options):
    """Causal attention. P feeds the second product from registers on Hopper and from TMEM on Blackwell."""
    q, k, v = (random_array((heads, tokens, depth), dtype, seed) for seed in (1, 2, 3))
    out = output_array(q.shape, bfloat16)
    tiles = [Tiled(array, (1, rows, depth)) for array, rows in ((q, m), (k, 64), (v, 64), (out, m))]
    scale, grid = depth**-0.5, (tokens // m, heads, 1)
    options["omissions"] = UNDRAINED[specialize]
    case = build(attention_kernel, arch, [*tiles, scale], {"SPECIALIZE": specialize}, grid=grid, **options)
    return case.expecting(out, attention_reference(q, k, v, scale, True), 3e-2 if q.itemsize == 1 else 5e-3)


@triton.jit
def tile_copy_kernel(source, target, plain, RANK: tl.constexpr, SIZE: tl.constexpr):
    if RANK == 2:
        tile = source.load([1, 16])
    elif RANK == 3:
        tile = source.load([1, 1, 16])
    elif RANK == 4:
        tile = source.load([1, 1, 1, 16])
    else:
        tile = source.load([1, 1, 1, 1, 16])
    tl.store(plain + tl.arange(0, SIZE), tile.reshape(SIZE))
    counted = tl.arange(0, SIZE).to(tl.float16).reshape(tile.shape)
    if RANK == 2:
        target.store([1, 16], counted)
    elif RANK == 3:
        target.store([1, 1, 16], counted)
    elif RANK == 4:
        target.store([1, 1, 1, 16], counted)
    else:
        target.store([1, 1, 1, 1, 16], counted)


def tile_copy(arch, rank, row_bytes):
    """TMA on one side and ordinary accesses on the other, so that a wrong swizzle cannot undo itself."""
    block = (*[2] * (rank - 2), 8, row_bytes // 2)
    shape = (*[3] * (rank - 2), 8, block[-1] + 16)
    size, count = int(np.prod(block)), int(np.prod(shape))
    source, both = random_array(shape, np.float16, 1), output_array(count + size, np.float16)
    target, plain = both[:count].reshape(shape), both[count:]
    inside = (*[slice(1, None)] * (rank - 1), slice(16, None))
    loaded, stored = np.zeros(block), np.full(shape, np.nan)
    loaded[..., :7, :] = source[inside]
    stored[inside] = np.arange(size).astype(np.float16).reshape(block)[..., :7, :]
    arguments = [Tiled(source, block), Tiled(target, block), plain]
    case = build(tile_copy_kernel, arch, arguments, {"RANK": rank, "SIZE": size})
    return case.expecting(both, np.concatenate([stored.ravel(), loaded.ravel()]), 0)


@triton.jit
def tile_sum_kernel(target, SIZE: tl.constexpr):
    counted = tl.arange(0, SIZE).to(tl.float32) * (1 + tl.program_id(0))
    target.atomic_add([1, 1, 1, 16], counted.reshape(target.block_shape))


def tile_sum(arch):
    """Two CTAs add a tile to the same place, past whose edge it reaches."""
    block, target = (2, 2, 8, 32), random_array((3, 3, 8, 48), np.float32, 1)
    size, start, expected = int(np.prod(block)), target.copy(), target.astype(np.float64)
    expected[1:, 1:, 1:, 16:] += 3 * np.arange(size).reshape(block)[:, :, :7]
    case = build(tile_sum_kernel, arch, [Tiled(target, block)], {"SIZE": size}, grid=(2, 1, 1))
    return case.expecting(target, expected, 1e-6, start)


@triton.jit
def ragged_copy_kernel(source, plain, first, count, SIZE: tl.constexpr):
    tile = load_ragged(source, first, count, [0, 1, 0])
    tl.store(plain + tl.arange(0, SIZE), tile.reshape(SIZE))


def ragged_copy(arch, first=7, count=11):
    """Triton's ragged descriptors have rank 5, reach a slice by wrapping at 2^64, and zero rows past it."""
    source, block = random_array((40, 3, 64), np.float16, 1), (16, 2, 64)
    as_tensor = SimpleNamespace(
        shape=source.shape,
        dtype=tl.float16,
        stride=lambda axis: source.strides[axis] // source.itemsize,
        data_ptr=lambda: source.ctypes.data,
    )
    ragged = create_ragged_descriptor(as_tensor, block)
    tiled = Tiled(source, tuple(ragged.block_shape), shape=ragged.shape, strides=ragged.strides)
    plain, expected = output_array(block, np.float16), np.zeros(block)
    expected[:count] = source[first : first + count, 1:]
    case = build(ragged_copy_kernel, arch, [tiled, plain, first, count], {"SIZE": plain.size})
    return case.expecting(plain, expected, 0)


@triton.jit
def scalar_kernel(reals, integers, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    x, n = tl.load(reals + at), tl.load(integers + at)
    wide, small = n.to(tl.int64) * 1000003, n.to(tl.int8)
    results = (
        tl.exp(x) + tl.log(tl.abs(x)) + tl.sqrt(tl.abs(x)) + tl.sigmoid(x),
        tl.sin(x * 1e6) + tl.cos(x) + tl.erf(x),
        libdevice.tanh(x) + libdevice.pow(tl.abs(x), x) + libdevice.log1p(x * x),
        tl.floor(x * 3) + tl.ceil(x) * 8 + libdevice.rint(x * 5) * 64,
        (n // 7 % 13 + n % (at + 1) + (n >> 27) + (n & 5 ^ 3)).to(tl.float32),
        (wide // (at + 5) % 101 + (wide >> 40) % 16).to(tl.float32),
        (small * small + tl.maximum(small, 3)).to(tl.int8).to(tl.float32),
        (x.to(tl.float16) * x.to(tl.float16)).to(tl.float32) + x.to(tl.float8e4nv).to(tl.float32),
        (x.to(tl.float64) / 3 + n.to(tl.float64) * 1e-8).to(tl.float32),
        tl.cumsum(tl.where((n > 0) & (x < 1), x, 0.0), 0) + tl.max(n % 50, 0),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * SIZE + at, results[row])


def scalar_math(arch, size=256):
    """What LLVM and libdevice make of the scalar arithmetic that a mask or score function might use."""
    reals = random_array(size, np.float32, 1)
    integers = aligned(np.random.default_rng(2).integers(-(2**30), 2**30, size, np.int32))
    x, n, at = reals.astype(np.float64), integers.astype(np.int64), np.arange(size)
    wide, small, half = n * 1000003, integers.astype(np.int8), reals.astype(np.float16)

    def quotient(a, b):
        return np.sign(a) * (np.abs(a) // b)

    expected = [
        np.exp(x) + np.log(np.abs(x)) + np.sqrt(np.abs(x)) + 1 / (1 + np.exp(-x)),
        np.sin((reals * np.float32(1e6)).astype(np.float64)) + np.cos(x) + np.vectorize(math.erf)(x),
        np.tanh(x) + np.abs(x) ** x + np.log1p(x * x),
        np.floor(x * 3) + np.ceil(x) * 8 + np.rint(x * 5) * 64,
        np.fmod(quotient(n, 7), 13) + np.fmod(n, at + 1) + (n >> 27) + (n & 5 ^ 3),
        np.fmod(quotient(wide, at + 5), 101) + np.fmod(wide >> 40, 16),
        small * small + np.maximum(small, 3),
        (half * half).astype(np.float64) + reals.astype(float8_e4m3fn).astype(np.float64),
        x / 3 + n * 1e-8,
        np.cumsum(np.where((n > 0) & (x < 1), x, 0)) + np.fmod(n, 50).max(),
    ]
    out = output_array((len(expected), size), np.float32)
    case = build(scalar_kernel, arch, [reals, integers, out], {"SIZE": size})
    return case.expecting(out, np.array(expected, np.float64), 1e-7)
