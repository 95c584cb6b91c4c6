"""Matrix operands of the tensor cores: shared-memory descriptors, and decoding to f32.

Every MMA instruction reduces over 32 bytes of its operands, whatever their type.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from . import undefined
from .errors import IllegalInstruction, Unsupported
from .lanes import Array
from .ptx import SMALL_FLOATS, type_bits
from .shared_memory import CHUNK, Cells, SharedMemory, cells_at, swizzled
from .statements import Statement

K_BYTES = 32
_CORE_ROWS = 8
_FIELD = 0x3FFF
_ADDRESS_FIELDS = _FIELD | _FIELD << 16 | _FIELD << 32
_BASE_OFFSET = 7 << 49
_WGMMA_SWIZZLES = {0: 0, 1: 128, 2: 64, 3: 32}
_TCGEN05_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}
_TCGEN05_VERSION = 1 << 46


class Factor(NamedTuple):
    """An operand as f32 rows of length K, with a mark for each row if any is undefined."""

    values: Array
    marks: Array | None


def product_of(a: Factor, b: Factor) -> Array:
    """Return a times b's transpose. As on a GPU, an element's bits do not depend on its row or column.

    In f32, some BLAS kernels order each sum by its place.
    """
    return (a.values.astype(np.float64) @ b.values.T.astype(np.float64)).astype(np.float32)


@dataclass(frozen=True)
class SharedMatrix:
    cells: Cells
    rows: int
    element: str
    mn_major: bool
    form: str

    def load(self, shared: SharedMemory, statement: Statement) -> Factor:
        data, marks = shared.get(self.cells)
        found = undefined.read_by(marks, statement)
        values = decode(data, self.element)
        if not self.mn_major:
            row_marks = None if found is None else found.reshape(self.rows, -1).max(1)
            return Factor(values.reshape(self.rows, -1), row_marks)
        values = values.reshape(-1, self.rows)
        return Factor(values.T, None if found is None else found.reshape(*values.shape, -1).max((0, 2)))


def decode(data: Array, element: str) -> Array:
    """Widen the elements packed along the last axis of `data` to f32."""
    values: Array
    if element == "bf16":
        values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif element == "tf32":
        values = (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    else:
        table = _decoding_table(element)
        values = table.take(data.view(np.uint8 if len(table) == 256 else np.uint16))
    return values


@cache
def _decoding_table(element: str) -> Array:
    bits = type_bits(element)
    table: Array = np.arange(1 << bits, dtype=f"u{bits // 8}").view(SMALL_FLOATS[element]).astype(np.float32)
    return table


def from_words(words: Array, marks: Array | None, element: str) -> Factor:
    """An operand held in registers or tensor memory, given as rows of 32-bit words."""
    return Factor(decode(np.ascontiguousarray(words), element), None if marks is None else marks.max(1))


def _swizzle_of(descriptor: int, family: str) -> int:
    if family == "wgmma":
        swizzle, known = _WGMMA_SWIZZLES[descriptor >> 62], 3 << 62
    else:
        mode = descriptor >> 61
        if mode == 1:
            raise Unsupported(f"descriptor {descriptor:#018x}: 32-byte swizzle atoms are not modelled")
        if mode not in _TCGEN05_SWIZZLES:
            raise IllegalInstruction(f"descriptor {descriptor:#018x}: swizzle mode {mode} does not exist")
        if descriptor >> 46 & 7 != 1:
            raise IllegalInstruction(f"descriptor {descriptor:#018x}: bits 46 to 48 must hold 1")
        swizzle, known = _TCGEN05_SWIZZLES[mode], 7 << 61 | _TCGEN05_VERSION
    if descriptor & _BASE_OFFSET:
        raise Unsupported(f"descriptor {descriptor:#018x}: a base offset other than 0 is not modelled")
    if stray := descriptor & ~(known | _ADDRESS_FIELDS):
        raise Unsupported(f"descriptor {descriptor:#018x}: bits {stray:#x} are reserved or not modelled")
    return swizzle


@lru_cache(maxsize=8192)
def shared_matrix(descriptor: int, family: str, rows: int, element: str, mn_major: bool) -> SharedMatrix:
    """Decode a descriptor of `family` "wgmma" or "tcgen05", by the PTX ISA's table of canonical layouts."""
    swizzle = _swizzle_of(descriptor, family)
    start, leading, stride = ((descriptor >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    element_bytes = type_bits(element) // 8
    if mn_major:
        if element_bytes == 4 or rows * element_bytes % CHUNK:
            raise Unsupported(f"an MN-major operand of {rows} {element} rows is not modelled")
        k_group, k = np.divmod(np.arange(K_BYTES // element_bytes)[:, None], _CORE_ROWS)
        chunk = np.arange(rows * element_bytes // CHUNK)
        if swizzle:
            span, within = np.divmod(chunk * CHUNK, swizzle)
            offsets = k_group * stride + k * swizzle + span * leading + within
        else:
            offsets = k_group * leading + k * CHUNK + chunk * stride
    else:
        row_group, row = np.divmod(np.arange(rows)[:, None], _CORE_ROWS)
        chunk = np.arange(K_BYTES // CHUNK)
        offsets = row_group * stride + row * (swizzle or CHUNK) + chunk * (CHUNK if swizzle else leading)
    form = (
        f"{family} descriptor, {8 * element_bytes}-bit {'MN' if mn_major else 'K'}-major, swizzle {swizzle}"
    )
    cells = cells_at(swizzled(start + offsets.ravel(), swizzle), CHUNK)
    return SharedMatrix(cells, rows, element, mn_major, form)
