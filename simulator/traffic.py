"""What a launch touches in global memory. A launch that overlaps it must wait before it touches the same."""

from __future__ import annotations

import numpy as np

from .errors import Race
from .lanes import Array


class _Runs:
    """Runs of bytes. Few launches are overlapped, so they are sorted only at the first search."""

    def __init__(self) -> None:
        self._added: list[tuple[Array, int]] = []
        self._sorted: tuple[Array, Array] | None = None

    def add(self, starts: Array, nbytes: int) -> None:
        self._added.append((starts, nbytes))
        self._sorted = None

    def first_shared(self, starts: Array, nbytes: int) -> int | None:
        if not self._added:
            return None
        own_starts, furthest_ends = self._sorted = self._sorted or self._sort()
        last = np.searchsorted(own_starts, starts + nbytes) - 1
        hits = starts[(last >= 0) & (furthest_ends[last] > starts)]
        return int(hits[0]) if hits.size else None

    def _sort(self) -> tuple[Array, Array]:
        starts = np.concatenate([starts for starts, _ in self._added])
        ends = np.concatenate([starts + nbytes for starts, nbytes in self._added])
        order = np.argsort(starts)
        return starts[order], np.maximum.accumulate(ends[order])


class Traffic:
    def __init__(self, entry: str, overlapped: Traffic | None) -> None:
        self.entry, self.overlapped = entry, overlapped
        self.has_waited = False
        self._reads, self._writes = _Runs(), _Runs()

    def record(self, starts: Array, nbytes: int, *, write: bool, waited: bool) -> None:
        starts = starts.astype(np.int64)
        earlier = None if waited else self.overlapped
        while earlier:  # a launch that itself started early may not have waited yet
            earlier._check_apart(starts, nbytes, write)
            earlier = earlier.overlapped
        (self._writes if write else self._reads).add(starts, nbytes)

    def check_ended_last(self) -> None:
        if self.overlapped and not self.has_waited:
            raise Race(
                f"'{self.entry}' can end before '{self.overlapped.entry}', which it overlaps\n"
                "  help: have a thread execute griddepcontrol.wait, since later launches wait for this one"
            )

    def _check_apart(self, starts: Array, nbytes: int, write: bool) -> None:
        conflicting = {"write": self._writes, "read": self._reads} if write else {"write": self._writes}
        for kind, runs in conflicting.items():
            if (address := runs.first_shared(starts, nbytes)) is not None:
                raise Race(
                    f"race on global address {address:#x}: this {'write' if write else 'read'} is not "
                    f"ordered after the {kind} by '{self.entry}', which this launch overlaps\n"
                    "  help: execute griddepcontrol.wait first"
                )


def rows_of(view: Array) -> tuple[Array, int]:
    """The addresses of a view's rows along its last axis, which is contiguous, and their length."""
    starts = np.array([view.ctypes.data], np.int64)
    for size, stride in zip(view.shape[:-1], view.strides, strict=False):
        starts = (starts[:, None] + np.arange(size) * stride).ravel()
    return starts, view.shape[-1] * view.itemsize
