"""The sentences and groupings that the text and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from attnc.dialects.axes import other_axis

from .cycles import CYCLES_A_COPY, SCHEDULERS, SMEM_BYTES_A_CYCLE, UNITS, Card, Estimate
from .explanation import Explanation
from .loops import COPIES, MMAS
from .sass import LOCAL, Mix, count
from .skipping import culprit
from .structure import Region

GROUPS = {
    "tensor cores": (*MMAS, "WARPGROUP"),
    "special functions": ("MUFU",),
    "floating point": ("F", "H", "I2F"),
    "data movement": (*COPIES, "UTMA", "UBLK", "LD", "ST", "ULD", "SHFL", "ATOM", "RED"),
    "barriers, branches": (
        *("SYNCS", "UTCBAR", "ARRIVES", "BAR", "BRA", "BRX", "BSSY", "BSYNC", "FENCE", "MEMBAR"),
        *("WARPSYNC", "NANOSLEEP", "EXIT", "CALL", "RET"),
    ),
}
OTHER = "integer, other"

LAUNCH_HEADS = ("launch", "its tile, and what it writes", "threads", "registers", "spilled", "SMEM")


def group_of(kind: str) -> str:
    """The group with the longest matching start, so that FENCE is no floating point."""
    starts = ((len(start), group) for group in GROUPS for start in GROUPS[group] if kind.startswith(start))
    return max(starts, default=(0, OTHER))[1]


def by_kind(mix: Mix) -> list[tuple[str, int]]:
    """Opcodes without their modifiers, the commonest first."""
    kinds = Counter[str]()
    for opcode, number in sorted(mix.items()):
        kinds[opcode.partition(".")[0]] += number
    return kinds.most_common()


def span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"


def beneath(region: Region, regions: tuple[Region, ...]) -> Region | None:
    """The earlier region that this one shares its memory with."""
    return next((other for other in regions[: regions.index(region)] if other.end > region.start), None)


def plural(number: int, noun: str, nouns: str = "") -> str:
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"


def whole_function(mix: Mix) -> str:
    local = count(mix, *LOCAL) or "none"
    return f"The whole function has {mix.total():,} instructions, of which {local} use local memory."


def trip(found: Explanation) -> str:
    held, streamed = ("rows", "keys") if found.inputs.problem.resident == "query" else ("keys", "queries")
    return f"{found.structure.trip.rows} {held} by {found.structure.trip.keys} {streamed} on one SM"


def loop(found: Explanation) -> str:
    return f"the {other_axis(found.inputs.problem.resident)} loop"


def rate(unit: str, card: Card) -> str:
    return {
        "tensor": f"{card.flops_a_cycle:,} 16-bit FLOPs a cycle",
        "sfu": f"{card.exponentials_a_cycle} exponentials a cycle",
        "issue": f"busiest of {SCHEDULERS} schedulers",
        "smem": f"{SMEM_BYTES_A_CYCLE} bytes a cycle",
        "copies": f"one in {CYCLES_A_COPY} cycles",
        "memory": f"{card.bytes_a_second / 1e12:g} TB/s over {card.sms} SMs",
    }[unit]


def verdict(found: Explanation, estimate: Estimate) -> str:
    nouns = ("query", "queries") if found.inputs.problem.resident == "query" else ("key",)
    return (
        f"The limit is {UNITS[estimate.limit]}: at least {estimate.per_pair:.3g} cycles for each "
        f"query-key pair, with {plural(found.held_length, *nouns)} a sequence."
    )


def caveat(estimate: Estimate) -> str:
    card = estimate.card
    basis = f"Estimates from the {card.name}'s published rates, for a full tile with no waiting."
    return basis if card.target == "sm_90a" else f"{basis} No {card.name} has run attnc."


def opening(found: Explanation) -> Iterator[str]:
    """Tiles visited and needed, why they differ, and the time."""
    if (tiles := found.tiles) is None:
        return
    structure, lengths = (
        found.structure,
        f"{plural(found.q_len, 'query', 'queries')} by {plural(found.kv_len, 'key')}",
    )
    yield f"For {lengths}, a head visits {plural(tiles.trips, 'tile')}, and needs {tiles.needed:,}."
    cause = culprit(found.mask)
    place = f"`{cause.op}` at {Path(cause.line[0]).name}:{cause.line[1]}"
    if tiles.is_mapped:
        yield (
            f"The {place} hides tiles from interval arithmetic, so each call first computes a map of them. "
            "To do that once, keep what return_tile_map=True returns."
        )
    elif tiles.trips > tiles.needed and cause.args:
        yield f"The {place} keeps the others from being skipped."
    if estimate := found.estimate:
        card, work = estimate.card, structure.work
        trips = tiles.trips * work.head_blocks * work.repeats * work.ctas
        microseconds = trips * estimate.cycles[estimate.limit] / card.sms / card.mhz
        yield (
            f"Estimated time for all heads of one such sequence, on a busy {card.name}: "
            f"at least {microseconds:,.1f} µs."
        )


def tiling(found: Explanation) -> str:
    assert found.tiles is not None
    lengths = f"{plural(found.q_len, 'query', 'queries')} by {plural(found.kv_len, 'key')}"
    return f"{lengths}, head {found.head}, in tiles of {found.tiles.tokens} by {found.tiles.keys}."


def table_note(found: Explanation) -> str:
    shapes = " and ".join(str(list(shape)) for shape in found.table_shapes)
    return (
        shapes and f"The mask reads a table of shape {shapes}. An index past the end reads the last element."
    )
