"""Global memory: ranges of this process's own address space that a kernel may touch."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import numpy as np

from .errors import InvalidLaunch, OutOfBounds
from .lanes import Array

# Generic addresses of the other state spaces. No host pointer has these top bits.
SHARED_WINDOW = 0xF001 << 48
PARAM_WINDOW = 0xF002 << 48
LOCAL_WINDOW = 0xF003 << 48
WINDOW_MASK = 0xFFFF << 48


@dataclass
class Region:
    name: str
    start: int
    end: int
    writable: bool
    data: Array


class Memory:
    """The host buffers that a kernel sees, each at its own host address. Nothing is copied."""

    def __init__(self) -> None:
        self._regions: list[Region] = []
        self._kept_alive: list[Array] = []

    def map(self, name: str, address: int, nbytes: int, *, writable: bool) -> None:
        """Show the kernel `nbytes` at `address`. The caller keeps that buffer alive."""
        if nbytes < 0 or (nbytes and address <= 0):
            raise InvalidLaunch(f"cannot map {nbytes} bytes at {address:#x} as '{name}'")
        if nbytes:
            data = np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(address)), np.uint8)
            self._regions.append(Region(name, address, address + nbytes, writable, data))

    def add(self, array: Array, name: str = "") -> int:
        """Map the bytes that `array` spans, keep it alive, and return the address of its first element."""
        low, high = np.lib.array_utils.byte_bounds(array)
        self._kept_alive.append(array)
        name = name or f"array {len(self._regions)}"
        self.map(name, low, high - low if array.size else 0, writable=array.flags.writeable)
        return int(array.ctypes.data)

    def copy(self) -> Memory:
        """The same mappings, in a table that can grow without changing this one."""
        other = Memory()
        other._regions, other._kept_alive = list(self._regions), list(self._kept_alive)
        return other

    def find(self, start: int, end: int, *, write: bool) -> Region | None:
        for region in self._regions:
            if region.start <= start and end <= region.end and (region.writable or not write):
                return region
        return None

    def bytes_at(self, address: int, nbytes: int, *, write: bool) -> Array:
        """A view of one contiguous range."""
        region = self.find(address, address + nbytes, write=write)
        if region is None:
            raise self._fault(address, nbytes, write)
        return region.data[address - region.start :][:nbytes]

    def gather(self, addresses: Array, nbytes: int) -> Array:
        """`nbytes` from each address, as rows."""
        region = self.find(int(addresses.min()), int(addresses.max()) + nbytes, write=False)
        if region is None:
            return np.stack([self.bytes_at(address, nbytes, write=False) for address in addresses.tolist()])
        rows: Array = region.data[_byte_index(addresses, region, nbytes)]
        return rows

    def scatter(self, addresses: Array, rows: Array) -> None:
        nbytes = rows.shape[1]
        region = self.find(int(addresses.min()), int(addresses.max()) + nbytes, write=True)
        if region is None:
            for address, row in zip(addresses.tolist(), rows, strict=True):
                self.bytes_at(address, nbytes, write=True)[:] = row
        else:
            region.data[_byte_index(addresses, region, nbytes)] = rows

    def _fault(self, address: int, nbytes: int, write: bool) -> OutOfBounds:
        access = f"global {'write' if write else 'read'} of {nbytes} bytes at {address:#x}"
        if readable := self.find(address, address + nbytes, write=False):
            return OutOfBounds(f"{access} is to '{readable.name}', which is read-only")
        if not self._regions:
            return OutOfBounds(f"{access}: no memory is mapped")
        near = min(self._regions, key=lambda region: max(region.start - address, address - region.end + 1, 0))
        return OutOfBounds(
            f"{access} is outside mapped memory: it starts at byte {address - near.start} "
            f"of '{near.name}', which has {near.end - near.start}"
        )


def _byte_index(addresses: Array, region: Region, nbytes: int) -> Array:
    index: Array = (addresses.astype(np.int64) - region.start)[:, None] + np.arange(nbytes)
    return index
