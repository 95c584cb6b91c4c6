"""Give each tensor-memory channel its columns.

Ensures: channels have offsets and strides, and their function a column count. A channel that the schedule
         lets alias another lies over it slot by slot, once they are proved never to be live together.
Rejects: an alias that cannot be proved, and more columns than the target has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from mlir import ir

from attnc.dialects import pipe
from attnc.dialects.attributes import set_attribute
from attnc.dialects.diagnostics import error_at
from attnc.dialects.layout import round_up
from attnc.dialects.steps import covers

from ..analysis.ordering import Event, Ordering, Use, orderings, precedes
from ..analysis.slots import slot_sizes
from ..registry import Kernel, channels_of, register_pass

COLUMN_UNIT = 32  # tcgen05.alloc takes a power of two, at least this


@register_pass("allocate-tmem")
def allocate_tmem(kernel: Kernel) -> None:
    for function in kernel.functions:
        channels = {
            name: channel for name, channel in channels_of(function).items() if channel.space == "tmem"
        }
        if channels:
            _allocate(kernel, function, channels)


def _allocate(kernel: Kernel, function: ir.Operation, channels: dict[str, pipe.Channel]) -> None:
    sizes = slot_sizes(function)
    hosts = {
        name: _host_of(name, host, channels)
        for guest, host in kernel.schedule.get("aliases", [])
        for name in channels
        if covers(guest, name)
    }
    for ordering in orderings(function) if hosts else ():
        _prove_aliases(ordering, channels, hosts)
    owners, used = [channel for name, channel in channels.items() if name not in hosts], 0
    for channel in owners:
        sharing = [channel, *(channels[guest] for guest, host in hosts.items() if host == channel.name)]
        stride = round_up(max(sizes[member.name] for member in sharing), COLUMN_UNIT)
        for member in sharing:
            member.offset, member.stride = used, stride
        used += stride * channel.depth
    limit = kernel.target.tmem_columns
    if used > limit:
        raise error_at(
            owners[0].op,
            f"TMEM needs {used} columns; {kernel.target.name} has {limit}",
            "live together: " + ", ".join(f"{c.name} ({c.depth} x {c.stride})" for c in owners),
            f"help: free {used - limit} columns with fewer row_tiles or key_rows, shallower rings, "
            "or an alias",
        )
    set_attribute(function, "tmem_columns", 1 << (used - 1).bit_length())


def _host_of(guest: str, host: str, channels: Iterable[str]) -> str:
    """The one channel that `host` covers, among those of the guest's part."""
    wanted = ".".join(
        [host, *(word for word in guest.split(".") if word.isdigit() and not host[-1].isdigit())]
    )
    found = [name for name in channels if covers(wanted, name)]
    return found[0] if len(found) == 1 else wanted


def _prove_aliases(ordering: Ordering, channels: dict[str, pipe.Channel], hosts: dict[str, str]) -> None:
    """Order within a role counts too: a warp touches only its own lanes, and MMAs run as issued."""
    clocks = ordering.clocks(lambda event: event.channel in channels)
    lives: dict[Use, list[Event]] = defaultdict(list)
    for event in ordering.events:
        if event.kind == "access":
            lives[event.use].append(event)

    def ends_before(first: Use, second: Use) -> bool:
        return all(precedes(a, clocks[b]) for a, b in product(lives[first], lives[second]))

    for guest, host in hosts.items():
        depth = channels[guest].depth
        if host not in channels or host in hosts or channels[host].depth != depth:
            raise error_at(
                channels[guest].op,
                f"{guest} cannot lie over {host}",
                "help: alias rings of one depth in tmem",
            )
        for a, b in product(*([use for use in lives if use[0] == name] for name in (guest, host))):
            if (a[1] - b[1]) % depth == 0 and not (ends_before(a, b) or ends_before(b, a)):
                raise error_at(
                    lives[a][0].op,
                    f"{guest} cannot lie over {host}: they are live together",
                    f"help: drop the alias, or order the steps so that {guest} is read "
                    f"before {host} is refilled",
                )
