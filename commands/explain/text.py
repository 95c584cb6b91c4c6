"""An explanation as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from . import wording
from .cycles import UNITS
from .explanation import Explanation
from .sass import Mix
from .structure import Region
from .tiles import CLASSES

WIDTH, BAR = 100, 30


def text_of(found: Explanation, is_first: bool = True) -> str:
    """The first of an entry's launches also says what they share."""
    target, report = found.inputs.target, found.report
    memories = {
        f"Shared memory (SMEM): {report.smem_bytes:,} of {target.smem_bytes:,} bytes": found.structure.smem,
        f"Tensor memory (TMEM): {report.tmem_columns} of {target.tmem_columns} columns": found.structure.tmem,
    }
    sections = {
        **({f"{found.name}, for {target.name}, entry {found.entry}": _summary(found)} if is_first else {}),
        **({"Launches, in order": _launches(found)} if is_first and found.launches else {}),
        **({f"Launch {found.launch}\n{'=' * WIDTH}": _opening(found)} if found.launch else {}),
        f"Roles: {report.registers} registers a thread at launch, {report.spill_bytes} bytes spilled": _roles(
            found
        ),
        "Channels": _channels(found),
        **{title: _map(regions) for title, regions in memories.items() if regions},
        f"Instruction mix, of one warp in one trip of {wording.loop(found)}": _mixes(found),
        f"Estimated cycles for one trip: {wording.trip(found)}": _cycles(found),
        "Mask": _tiles(found),
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {line}" for line in body)]) for title, body in sections.items()
    )


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH - 2, subsequent_indent=indent, break_on_hyphens=False)


def _table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    """Whole numbers go to the right."""
    cells = [heads, *([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    sides = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[0]]
    return [
        "  ".join(pad(cell, size) for pad, cell, size in zip(sides, row, widths)).rstrip() for row in cells
    ]


def _summary(found: Explanation) -> Iterator[str]:
    yield from () if found.launch else _opening(found)
    yield from _wrap(found.spec, "  ")
    yield from _wrap(f"Entries: {', '.join(found.entries)}", "  ")
    yield from (f"ptxas: {warning}" for warning in found.report.warnings)


def _opening(found: Explanation) -> list[str]:
    return [line for sentence in wording.opening(found) for line in _wrap(sentence, "  ")]


def _launches(found: Explanation) -> list[str]:
    return _table(wording.LAUNCH_HEADS, found.launches)


def _roles(found: Explanation) -> list[str]:
    rows = [
        (role.name, wording.span(role.warps), found.registers(role), ", ".join(role.steps))
        for role in found.structure.roles
    ]
    return _table(("role", "warps", "registers", "steps"), rows)


def _channels(found: Explanation) -> list[str]:
    rows = [
        (
            channel.name,
            channel.space,
            channel.depth,
            channel.holds,
            "tile" if channel.each_tile else "item",
            f"{', '.join(channel.producers)} -> {', '.join(channel.consumers)}",
        )
        for channel in found.structure.channels
    ]
    return _table(("channel", "in", "slots", "each holds", "filled each", "roles"), rows)


def _map(regions: tuple[Region, ...]) -> list[str]:
    rows = []
    for region in regions:
        other = wording.beneath(region, regions)
        slots = f"{region.slots} x {region.size // region.slots:,}" if region.slots > 1 else ""
        rows.append(
            (region.start, region.size, slots, region.name + (f", over {other.name}" if other else ""))
        )
    return _table(("start", "size", "slots", "holds"), rows)


def _mix(title: str, mix: Mix) -> list[str]:
    # A tilde keeps each count beside its opcode.
    kinds = ", ".join(f"{number}~{kind}" for kind, number in wording.by_kind(mix))
    return [line.replace("~", " ") for line in _wrap(f"{title}: {mix.total():,} = {kinds}", "    ")]


def _mixes(found: Explanation) -> Iterator[str]:
    if found.mixes is None:
        yield from _wrap(f"Not shown: {found.missing['mixes']}.")
    for name, mix in (found.mixes or {}).items():
        yield from _mix(name, mix)
    if whole := found.whole_mix:
        yield wording.whole_function(whole)


def _cycles(found: Explanation) -> Iterator[str]:
    if (estimate := found.estimate) is None:
        yield from _wrap(f"Not shown: {found.missing['estimate']}.")
        return
    most = estimate.cycles[estimate.limit]
    rows = [
        (UNITS[unit], round(each), "#" * round(BAR * each / most)) for unit, each in estimate.cycles.items()
    ]
    yield from _table(("unit", "cycles", ""), rows)
    yield from _wrap(wording.verdict(found, estimate))
    yield from _wrap(wording.caveat(estimate))


def _tiles(found: Explanation) -> Iterator[str]:
    if found.tiles is None:
        yield from _wrap(f"Not shown: {found.missing['tiles']}.")
        return
    yield wording.tiling(found)
    yield ", ".join(f"{found.tiles.count(kind):,} {name}" for kind, name in enumerate(CLASSES))
    yield from _wrap(wording.table_note(found))
