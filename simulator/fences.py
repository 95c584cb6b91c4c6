"""What a signal passes from one warp to another, by its memory order.

A relaxed signal always tells how far its sender has come, and carries what `tcgen05.fence` released. Other
accesses go with it only if a fence released them first, and reach the receiver only at a fence that acquires.
"""

from __future__ import annotations

import numpy as np

from .lanes import Array
from .ordering import DONE, REACHED, TENSOR, Agent, join

_ALWAYS_PASSED = (TENSOR, REACHED)


class Fences:
    """One warp's. `clock` is the warp's own, which is updated in place."""

    def __init__(self, clock: Array) -> None:
        self._clock = clock
        self._released_in_cta, self._released_in_cluster, self._observed = np.zeros(
            (3, *clock.shape), clock.dtype
        )

    def release(self, *, across_ctas: bool) -> None:
        join(self._released_in_cta, self._clock)
        if across_ctas:
            join(self._released_in_cluster, self._clock)

    def release_only(self, agent: Agent) -> None:
        for released in (self._released_in_cta, self._released_in_cluster):
            released[DONE, agent.index] = self._clock[DONE, agent.index]

    def acquire(self) -> None:
        join(self._clock, self._observed)

    def send(self, *, releases: bool, across_ctas: bool) -> Array:
        """Return the clock that a signal carries. It is good until the warp goes on."""
        if releases:
            return self._clock
        carried: Array = (self._released_in_cluster if across_ctas else self._released_in_cta).copy()
        for row in _ALWAYS_PASSED:
            carried[row] = self._clock[row]
        return carried

    def receive(self, carried: Array, *, acquires: bool) -> None:
        if acquires:
            join(self._clock, carried)
            return
        join(self._observed, carried)
        for row in _ALWAYS_PASSED:
            join(self._clock[row], carried[row])
