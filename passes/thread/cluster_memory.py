"""Scratch arrays in a cluster's shared memory, and the barriers around their use.

A CTA may be written to only once it has started, which a first cluster barrier proves. Every warp arrives
there at once, and waits as late as it may. A second barrier publishes the writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import nvvm

from attnc.dialects import pipe, tile, warp
from attnc.dialects.control import only_if
from attnc.dialects.types import element_bytes
from attnc.dialects.values import Val

from ..registry import find
from .slots import in_cta, shared_pointer
from .thread import Cta, Thread, lowers


def cluster_address(
    cta: Cta, array: str, element: ir.Type, indices: Sequence[Val], rank: Val | None
) -> ir.Value:
    """Of an element in the CTA of that rank, or with none, in this one."""
    scratch, (row, *column) = cta.cluster_arrays[array], indices
    index = row * int(scratch.sizes[1]) if len(scratch.sizes) > 1 else row
    own = shared_pointer(
        cta, (index + column[0] if column else index) * element_bytes(element) + scratch.offset
    )
    return own if rank is None else in_cta(own, rank)


def announce_start() -> None:
    warp.reconverge()
    nvvm.cluster_arrive_relaxed(aligned=True)


def _await_start() -> None:
    warp.reconverge()
    nvvm.cluster_wait(aligned=True)


def _meet() -> None:
    warp.reconverge()
    nvvm.cluster_arrive(aligned=True)
    nvvm.cluster_wait(aligned=True)


@lowers(tile.AwaitCluster)
def _await_cluster(_thread: Thread, _: tile.AwaitCluster) -> None:
    _meet()


def pass_barriers(has_peers: Val) -> None:
    """For warps that have written nothing to the cluster."""
    with only_if(has_peers):
        _await_start()
        warp.reconverge()
        nvvm.cluster_arrive_relaxed(aligned=True)
        nvvm.cluster_wait(aligned=True)


@contextmanager
def barriers_around(cta: Cta, role: pipe.Role, has_peers: Val) -> Iterator[None]:
    """Have the role that is lowered inside pass both barriers."""
    combines = bool(find(role.op, tile.AwaitCluster))
    writes = any(store.array in cta.cluster_arrays for store in find(role.op, tile.Store))
    if combines or writes:
        with only_if(has_peers):
            _await_start()
    yield
    if writes and not combines:
        with only_if(has_peers):
            _meet()
    elif not combines:
        pass_barriers(has_peers)
