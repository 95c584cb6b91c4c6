"""The figures of the page. Each role has one colour, which is also that of the channels that it fills."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import Any

from attnc.dialects.layout import WARP_LANES
from attnc.passes.analysis.registers import SM_REGISTERS

from . import wording
from .cycles import UNITS, Estimate
from .explanation import Explanation
from .markup import Markup, join, tag
from .sass import Mix
from .structure import Channel, Region
from .tiles import CLASSES, Tiles

COLOURS = 8  # as many as page.css has
_MOST_DRAWN_SLOTS = 16


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.3f}%"


def _colour(found: Explanation, role: str | None) -> str:
    names = [each.name for each in found.structure.roles]
    return f"--colour:var(--role{names.index(role) % COLOURS});" if role in names else "--colour:var(--grey);"


def cycle_bars(estimate: Estimate) -> Markup:
    most = estimate.cycles[estimate.limit]
    rows = (
        tag(
            "div.row" + ".limit" * (unit == estimate.limit),
            tag("span", UNITS[unit], tag("small", wording.rate(unit, estimate.card))),
            tag("div.track", tag("i", style=f"width:{_percent(cycles, most)}")),
            tag("b", f"{cycles:,.0f}"),
        )
        for unit, cycles in estimate.cycles.items()
    )
    return tag("div.units", rows)


def tile_grid(found: Explanation, tiles: Tiles) -> Markup:
    """The script paints the classes, which are given in runs: a letter, then how many tiles have it."""
    runs = "".join(f"{CLASSES[kind][0]}{len(list(run))}" for kind, run in groupby(tiles.classes.tobytes()))
    rows, columns = tiles.classes.shape
    canvas = tag(
        "canvas",
        id="tiles",
        role="img",
        aria_label="The class of each tile, with queries downwards and keys to the right",
        data_runs=runs,
        data_shape=f"{rows} {columns} {tiles.tokens} {tiles.keys} {found.q_len} {found.kv_len}",
    )
    meanings = ("never loaded", "masked", "no mask code runs")
    legend = (
        tag(
            "li",
            tag(f"i.swatch.{name}"),
            tag("b", f"{tiles.count(kind):,}"),
            f" {name}",
            tag("small", meaning),
        )
        for kind, (name, meaning) in enumerate(zip(CLASSES, meanings))
    )
    axes = tag("span.across", "keys →"), tag("span.down", "queries →")
    side = tag("div", tag("ul.classes", legend), tag("output", id="tile-under-pointer"))
    return tag("div.tiling", tag("div.plot", axes, canvas), side)


def roles_and_channels(found: Explanation) -> Markup:
    """Each role is a column, and each channel an arrow from the role that fills it to those that read it."""
    roles = found.structure.roles
    heads = (
        tag(
            "div.role",
            tag("b", role.name),
            tag("small", f"{'warps' if len(role.warps) > 1 else 'warp'} {wording.span(role.warps)}"),
            tag("small.steps", " ".join(role.steps)),
            style=_colour(found, role.name),
        )
        for role in roles
    )
    rows: list[Any] = [tag("div.lane.heads", tag("span"), tag("div.columns", heads))]
    for each_tile, title in ((True, "For each tile of keys"), (False, "For each work item")):
        channels = [channel for channel in found.structure.channels if channel.each_tile == each_tile]
        rows += [tag("h3", title), (_arrow(found, channel) for channel in _in_order_of_flow(channels))]
    return tag("div.scroll", tag("div.flow", rows, style=f"--roles:{len(roles)}"))


def _in_order_of_flow(channels: list[Channel]) -> list[Channel]:
    """Follow the data from the roles that read nothing."""
    ordered: list[Channel] = []
    reached = list(dict.fromkeys(role for channel in channels for role in channel.producers))
    reached = [role for role in reached if not any(role in channel.consumers for channel in channels)]
    for role in reached:
        for channel in sorted(channels, key=lambda channel: channel.name):
            if role in channel.producers and channel not in ordered:
                ordered.append(channel)
                reached += [name for name in channel.consumers if name not in reached]
    return ordered + [channel for channel in channels if channel not in ordered]


def _arrow(found: Explanation, channel: Channel) -> Markup:
    names = [role.name for role in found.structure.roles]
    sources, sinks = ([names.index(name) for name in side] for side in (channel.producers, channel.consumers))
    first, last = min(sources + sinks), max(sources + sinks)
    marks = [
        tag("i.wire", style=f"--at:{first};--span:{last - first}"),
        (tag("i.source", style=f"--at:{place}") for place in sources),
        (tag("i.sink" + ".leftward" * (place < sources[0]), style=f"--at:{place}") for place in sinks),
    ]
    label = tag(
        "div.label",
        tag("code", channel.name),
        tag("span.slots", [tag("i")] * min(channel.depth, _MOST_DRAWN_SLOTS)),
        tag("small", f"{channel.holds}, {channel.space}"),
    )
    route = f"{', '.join(channel.producers)} to {', '.join(channel.consumers)}"
    return tag(
        "div.lane",
        label,
        tag("div.wires", marks),
        title=f"{channel.name}: {wording.plural(channel.depth, 'slot')} of {channel.holds}, from {route}",
        data_channel=channel.name,
        style=_colour(found, channel.producers[0]),
    )


def memory_map(found: Explanation, regions: tuple[Region, ...], capacity: int, unit: str) -> Markup:
    producers = {channel.name: channel.producers[0] for channel in found.structure.channels}
    blocks, rows = [], []
    for region in regions:
        other, colour = wording.beneath(region, regions), _colour(found, producers.get(region.name))
        place = f"left:{_percent(region.start, capacity)};width:{_percent(region.size, capacity)};"
        slots = (
            f"{region.slots} × {region.size // region.slots:,}" if region.slots > 1 else f"{region.size:,}"
        )
        blocks.append(
            tag(
                "div.block" + ".over" * bool(other),
                tag("span", region.name) if region.size > capacity / 25 else None,
                title=f"{region.name}: {slots} {unit} from {region.start:,}",
                data_channel=region.name,
                style=f"{colour}{place}--slots:{region.slots}",
            )
        )
        cells = tag("i.swatch"), tag("code", region.name), other and tag("small", f"over {other.name}")
        numbers = tag("span.number", slots), tag("span.number.faint", f"at {region.start:,}")
        rows.append(tag("li", cells, numbers, data_channel=region.name, style=colour))
    scale = tag("div.scale", tag("span", 0), tag("span", f"{capacity:,} {unit}"))
    return join([tag("div.map", blocks), scale, tag("ul.legend", rows)])


def register_file(found: Explanation) -> Markup:
    blocks, rows, start = [], [], 0
    for role in found.structure.roles:
        threads, colour = len(role.warps) * WARP_LANES, _colour(found, role.name)
        size = threads * found.registers(role)
        place = f"left:{_percent(start, SM_REGISTERS)};width:{_percent(size, SM_REGISTERS)};"
        label = tag("span", role.name) if size > SM_REGISTERS / 25 else None
        blocks.append(
            tag("div.block", label, title=role.name, style=f"{colour}{place}--slots:{len(role.warps)}")
        )
        share = tag("span.number", f"{threads} threads × {found.registers(role)}")
        rows.append(tag("li", tag("i.swatch"), tag("code", role.name), share, style=colour))
        start += size
    scale = tag("div.scale", tag("span", 0), tag("span", f"{SM_REGISTERS:,} registers"))
    return join([tag("div.map", blocks), scale, tag("ul.legend", rows)])


def instruction_mixes(mixes: dict[str, Mix]) -> Markup:
    groups, most = [*wording.GROUPS, wording.OTHER], max(mix.total() for mix in mixes.values())

    def shade(group: str) -> str:
        return f"--colour:var(--group{groups.index(group)});"

    rows = []
    for name, mix in mixes.items():
        kinds, totals = wording.by_kind(mix), Counter[str]()
        for kind, number in kinds:
            totals[wording.group_of(kind)] += number
        parts = (
            tag(
                "i",
                title=f"{group}: {totals[group]}",
                style=f"{shade(group)}width:{_percent(totals[group], most)}",
            )
            for group in groups
            if totals[group]
        )
        opcodes = (
            tag("li", tag("b", number), f" {kind}", style=shade(wording.group_of(kind)))
            for kind, number in kinds
        )
        summary = tag("summary.row", tag("code", name), tag("div.track", parts), tag("b", f"{mix.total():,}"))
        is_open = "" if name == max(mixes, key=lambda each: mixes[each].total()) else None
        rows.append(tag("details", summary, tag("ul.opcodes", opcodes), open=is_open))
    key = (tag("li", tag("i.swatch"), group, style=shade(group)) for group in groups)
    return join([tag("div", rows), tag("ul.key", key)])
