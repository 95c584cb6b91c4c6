"""Gluon kernels, for the forms that Triton does not choose by itself."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .case import output_array, random_array
from .triton_launcher import Tiled, build

BY_ROWS, BY_COLUMNS, REPLICATED = [1, 0], [0, 1], [0, 0]


def tiled(array, block, split=None):
    element = {1: gl.float8e4nv, 2: gl.bfloat16, 4: gl.float32}[array.itemsize]
    layout = gl.NVMMASharedLayout.get_default_for(list(block), element, cga_layout=[split] if split else None)
    return Tiled(array, block, layout)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@gluon.jit
def staging(tensor):
    return gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)


@gluon.jit
def new_barrier(PAIRED: gl.constexpr = False, COUNT: gl.constexpr = 1):
    barrier = mbarrier.allocate_mbarrier(two_ctas=PAIRED)
    mbarrier.init(barrier, count=COUNT)
    return barrier


@gluon.jit
def store_tile(tensor, values):
    tile = staging(tensor)
    tile.store(values)
    hopper.fence_async_shared()
    tma.async_store(tensor, [0, 0], tile)
    tma.store_wait(0)


@gluon.jit
def addresses(pointer, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return pointer + rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def pair_kernel(a, b, c, B_K_MAJOR: gl.constexpr, A_IN_TMEM: gl.constexpr):
    rows: gl.constexpr = c.block_shape[0] // 2
    left, right = staging(a), staging(b)
    loaded, finished, own = new_barrier(True), new_barrier(), new_barrier()
    if A_IN_TMEM:
        mbarrier.expect(own, a.nbytes_per_cta)
        tma.async_load(a, [0, 0], own, left)
        mbarrier.wait(own, phase=0)
        a_layout: gl.constexpr = blackwell.TensorMemoryLayout(
            (rows, a.block_shape[1]), col_stride=1, cga_layout=((1, 0),), two_ctas=True
        )
        operand = blackwell.allocate_tensor_memory(a.dtype, a.block_shape, a_layout)
        operand.store(left.load(operand.get_reg_layout()))
        mbarrier.expect(loaded, b.nbytes_per_cta)
    else:
        operand = left
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, 0], loaded, left)
    tma.async_load(b, [0, 0], loaded, right)
    mbarrier.wait(loaded, phase=0)
    c_layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (rows, c.block_shape[1]), col_stride=1, cga_layout=((1, 0),), two_ctas=True
    )
    total = blackwell.allocate_tensor_memory(gl.float32, c.block_shape, c_layout)
    blackwell.tcgen05_mma(
        operand, right.permute((1, 0)) if B_K_MAJOR else right, total, use_acc=False, mbarriers=[finished]
    )
    mbarrier.wait(finished, phase=0)
    store_tile(c, total.load())


def pair_matmul(m, b_major, a_in_tmem=False, in_fp8=False):
    dtype, depth, n = (float8_e4m3fn, 128, 256) if in_fp8 else (bfloat16, 64, 128)
    a, b = (
        random_array((m, depth), dtype, 1),
        random_array((n, depth) if b_major == "K" else (depth, n), dtype, 2),
    )
    c = output_array((m, n), np.float32)
    b_split = BY_ROWS if b_major == "K" else BY_COLUMNS
    tiles = [tiled(a, a.shape, BY_ROWS), tiled(b, b.shape, b_split), tiled(c, c.shape, BY_ROWS)]
    case = build(pair_kernel, 100, tiles, {"B_K_MAJOR": b_major == "K", "A_IN_TMEM": a_in_tmem}, num_ctas=2)
    return case.expecting(c, product(a, b.T if b_major == "K" else b))


@gluon.jit
def reshape_kernel(source, target, STORE: gl.constexpr, LOAD: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 64), col_stride=1)
    tile = blackwell.allocate_tensor_memory(gl.float32, [128, 64], layout)
    stored: gl.constexpr = tile.get_reg_layout(instr_variant=STORE)
    loaded: gl.constexpr = tile.get_reg_layout(instr_variant=LOAD)
    tile.store(gl.load(addresses(source, 128, 64, stored)))
    gl.store(addresses(target, 128, 64, loaded), tile.load(loaded))


def tmem_round_trip(store, load):
    """Write with one shape and read with another, so that an error in one is not undone by the other."""
    source, target = random_array((128, 64), np.float32, 1), output_array((128, 64), np.float32)
    case = build(reshape_kernel, 100, [source, target], {"STORE": store, "LOAD": load})
    return case.expecting(target, source, 0)


@gluon.jit
def load_maximum_kernel(source, target):
    tile = blackwell.allocate_tensor_memory(gl.float32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1))
    layout: gl.constexpr = tile.get_reg_layout()
    tile.store(gl.load(addresses(source, 128, 64, layout)))
    values, peaks = tile.load_max(layout)
    gl.store(
        addresses(target, 128, 64, layout),
        values - gl.convert_layout(peaks, gl.SliceLayout(1, layout))[:, None],
    )


def load_maximum():
    source, target = random_array((128, 64), np.float32, 1), output_array((128, 64), np.float32)
    case = build(load_maximum_kernel, 103, [source, target])
    return case.expecting(target, source - source.max(1, keepdims=True), 0)


@gluon.jit
def tmem_copy_kernel(source, target):
    tile, loaded, copied = staging(source), new_barrier(), new_barrier()
    mbarrier.expect(loaded, source.nbytes_per_cta)
    tma.async_load(source, [0, 0], loaded, tile)
    mbarrier.wait(loaded, phase=0)
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 64), col_stride=1)
    held = blackwell.allocate_tensor_memory(gl.float32, [128, 64], layout)
    blackwell.tcgen05_copy(tile, held)
    blackwell.tcgen05_commit(copied)
    mbarrier.wait(copied, phase=0)
    gl.store(addresses(target, 128, 64, held.get_reg_layout()), held.load())


def tmem_copy():
    source, target = random_array((128, 64), np.float32, 1), output_array((128, 64), np.float32)
    return build(tmem_copy_kernel, 100, [tiled(source, source.shape), target]).expecting(target, source, 0)


@gluon.jit
def multicast_kernel(source, target):
    tile, loaded = staging(source), new_barrier()
    mbarrier.expect(loaded, source.nbytes_per_cta)
    tma.async_load(source, [0, 0], loaded, tile, multicast=True)
    mbarrier.wait(loaded, phase=0)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=[[1, 0]])
    gl.store(addresses(target, 64, 64, layout), tile.load(layout))


def multicast(arch):
    source, target = random_array((64, 64), bfloat16, 1), output_array((64, 64), bfloat16)
    case = build(multicast_kernel, arch, [tiled(source, source.shape, REPLICATED), target], num_ctas=2)
    return case.expecting(target, source.astype(np.float64), 0)


@gluon.jit
def async_wgmma_kernel(a, b, c, depth):
    """Two stages, with one group of wgmmas in flight across the loop's back edge."""
    left = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    loaded = new_barrier()
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = hopper.warpgroup_mma_init(gl.zeros((64, 64), gl.float32, layout))
    for step in range(depth // 64):
        stage = step % 2
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * 64], loaded, left.index(stage))
        tma.async_load(b, [step * 64, 0], loaded, right.index(stage))
        mbarrier.wait(loaded, phase=stage)
        total = hopper.warpgroup_mma(left.index(stage), right.index(stage), total, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[total])
    store_tile(c, hopper.warpgroup_mma_wait(0, deps=[total]))


def async_wgmma():
    a, b = random_array((64, 256), bfloat16, 1), random_array((256, 64), bfloat16, 2)
    c = output_array((64, 64), np.float32)
    case = build(async_wgmma_kernel, 90, [tiled(a, (64, 64)), tiled(b, (64, 64)), tiled(c, (64, 64)), 256])
    return case.expecting(c, product(a, b))


@gluon.jit
def gathered_kernel(a, b, c, SWIZZLE: gl.constexpr, BLACKWELL: gl.constexpr):
    """`cp.async` that signals an mbarrier, into tiles of any swizzle."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, rank=2)
    left = gl.allocate_shared_memory(gl.bfloat16, [128, 64], layout)
    right = gl.allocate_shared_memory(gl.bfloat16, [64, 64], layout)
    loaded, finished = new_barrier(False, 128), new_barrier()
    async_copy.async_load(left, addresses(a, 128, 64, blocked))
    async_copy.async_load(right, addresses(b, 64, 64, blocked))
    async_copy.mbarrier_arrive(loaded, increment_count=False)
    mbarrier.wait(loaded, phase=0)
    hopper.fence_async_shared()
    if BLACKWELL:
        held_as: gl.constexpr = blackwell.TensorMemoryLayout((128, 64), col_stride=1)
        held = blackwell.allocate_tensor_memory(gl.float32, [128, 64], held_as)
        blackwell.tcgen05_mma(left, right, held, use_acc=False, mbarriers=[finished])
        mbarrier.wait(finished, phase=0)
        total = held.load()
    else:
        zeros = gl.zeros((128, 64), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
        total = hopper.warpgroup_mma(left, right, zeros)
    gl.store(addresses(c, 128, 64, total.type.layout), total)


def gathered_matmul(arch, swizzle):
    a, b = random_array((128, 64), bfloat16, 1), random_array((64, 64), bfloat16, 2)
    c = output_array((128, 64), np.float32)
    case = build(gathered_kernel, arch, [a, b, c], {"SWIZZLE": swizzle, "BLACKWELL": arch == 100})
    return case.expecting(c, product(a, b))
