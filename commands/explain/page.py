"""An explanation as one HTML page, which needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import re
from collections import Counter
from importlib.resources import files
from typing import Any

from . import drawings, stages, wording
from .explanation import Explanation
from .markup import Markup, join, tag
from .page_file import OPENING

_SECTIONS = {
    "cycles": "Cycles",
    "mask": "Mask",
    "roles": "Roles",
    "memory": "Memory",
    "mix": "Instructions",
    "ir": "IR",
}
_VALUE_NAME = re.compile(r"[%^][\w#.]+")


def page_of(found: Explanation) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = (
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">\n"
    )
    body = [
        tag("title", f"{found.name} for {found.inputs.target.name}"),
        tag("style", Markup(style)),
        _header(found),
        tag("main", _cycles(found), _mask(found), _roles(found), _memory(found), _mix(found), _ir(found)),
        tag("script", Markup(script)),
    ]
    return f"{OPENING}{head}{join(body)}\n</html>\n"


def _section(name: str, title: str, lead: str, *content: Any, wide: bool = True) -> Markup:
    return tag("section" + ".wide" * wide, tag("h2", title), tag("p.lead", lead), content, id=name)


def _absent(found: Explanation, part: str) -> Markup:
    return tag("p.absent", f"Not shown: {found.missing[part]}.")


def _header(found: Explanation) -> Markup:
    report = found.report
    chips = filter(None, (found.inputs.target.name, found.entry, found.launch))
    title = tag("h1", found.name, (tag("span.chip", chip) for chip in chips))
    links = tag("nav", (tag("a", label, href=f"#{name}") for name, label in _SECTIONS.items()))
    warnings = [f"ptxas: {warning}" for warning in report.warnings]
    warnings += [f"{report.spill_bytes:,} bytes of registers are spilled."] if report.spill_bytes else []
    notes = tag("p", " ".join(wording.opening(found))), (tag("p.absent", text) for text in warnings)
    return tag("header", title, links, tag("code.spec", found.spec), notes)


def _cycles(found: Explanation) -> Markup:
    lead, estimate = f"For one trip of {wording.loop(found)}: {wording.trip(found)}.", found.estimate
    if estimate is None:
        return _section("cycles", "Estimated cycles", lead, _absent(found, "estimate"), wide=False)
    notes = tag("p", wording.verdict(found, estimate)), tag("p.note", wording.caveat(estimate))
    return _section("cycles", "Estimated cycles", lead, drawings.cycle_bars(estimate), notes, wide=False)


def _mask(found: Explanation) -> Markup:
    if found.tiles is None:
        return _section("mask", "Mask", "", _absent(found, "tiles"), wide=False)
    note = wording.table_note(found)
    figure = drawings.tile_grid(found, found.tiles)
    return _section("mask", "Mask", wording.tiling(found), figure, note and tag("p.note", note), wide=False)


def _roles(found: Explanation) -> Markup:
    lead = "Roles run side by side. A channel is a ring of slots that one role fills and others read."
    return _section("roles", "Roles and channels", lead, drawings.roles_and_channels(found))


def _memory(found: Explanation) -> Markup:
    report, target, structure = found.report, found.inputs.target, found.structure
    maps = [
        tag("h3", "Shared memory (SMEM)", tag("small", f"{report.smem_bytes:,} bytes")),
        drawings.memory_map(found, structure.smem, target.smem_bytes, "bytes"),
    ]
    if structure.tmem:
        maps += [
            tag("h3", "Tensor memory (TMEM)", tag("small", f"{report.tmem_columns} columns")),
            drawings.memory_map(found, structure.tmem, target.tmem_columns, "columns"),
        ]
    launch = f"{report.registers} a thread at launch, {report.spill_bytes:,} bytes spilled"
    maps += [tag("h3", "Registers", tag("small", launch)), drawings.register_file(found)]
    return _section("memory", "Memory", "Of one CTA. A ring has the colour of the role that fills it.", maps)


def _mix(found: Explanation) -> Markup:
    lead = f"What one warp executes in one trip of {wording.loop(found)}, on a full tile."
    lead += " Open a role for its opcodes."
    figure = drawings.instruction_mixes(found.mixes) if found.mixes else _absent(found, "mixes")
    whole = found.whole_mix and tag("p.note", wording.whole_function(found.whole_mix))
    return _section("mix", "Instruction mix", lead, figure, whole)


def _ir(found: Explanation) -> Markup:
    buttons, listings, before = list[Markup](), list[Markup](), list[str]()
    for name, text in stages.texts(found.inputs).items():
        # Values are numbered afresh after each pass, so lines are compared without their names.
        lines = [_VALUE_NAME.sub("", line).strip() for line in text.splitlines()]
        change, new = _compare(before, lines) if before else ("", [])
        buttons.append(tag("button" + ".idle" * (lines == before), name, tag("small", change)))
        purpose = tag("p.note", stages.contract(name).partition("\n")[0])
        listing = tag("pre", text, data_new=" ".join(map(str, new)))
        listings.append(tag("div.listing", purpose, listing, hidden="" if before else None))
        before = lines
    lead = "The program as it was traced, then after each pass. Lines that a pass made are tinted."
    return _section("ir", "IR", lead, tag("div.ir", tag("div.passes", buttons), tag("div", listings)))


def _compare(before: list[str], after: list[str]) -> tuple[str, list[int]]:
    """Return what changed in a few words, and the numbers of the new lines."""
    left, new = Counter(before), []
    for number, line in enumerate(after):
        left[line] -= 1
        if left[line] < 0:
            new.append(number)
    if new or +left:
        return f"+{len(new):,} −{(+left).total():,}", new
    return "no change" if after == before else "reordered", new
