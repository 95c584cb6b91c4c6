"""What `attnc tune` prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from attnc.compiler.schedule import Role, Schedule
from attnc.tunings.record import Record

from .moves import steps_in_use
from .search import Search

SHOWN = 10


def ranking(search: Search, heading: str) -> str:
    """Return a Markdown table of the best candidates, and each that failed."""
    default = search.default.schedule
    ranked = search.ranked()
    shown = [each for place, each in enumerate(ranked) if place < SHOWN or each is search.default]
    lines = [f"| {heading} | Schedule |", "| --- | --- |"]
    lines += [f"| {each.ratio:.3f} | {describe(each.schedule, default)} |" for each in shown]
    failed = [each for each in search.candidates if each.fault]
    lines += ["", f"{len(ranked)} ranked, {len(failed)} failed, {search.refused} refused by the compiler."]
    if unranked := len(search.candidates) - len(ranked) - len(failed):
        lines[-1] += f" {unranked} spill registers or are otherwise beyond the model."
    lines += [f"FAILED {describe(each.schedule, default)}: {each.fault}" for each in failed]
    return "\n".join(lines)


def listing(records: dict[Path, Record]) -> str:
    lines = []
    for path, record in sorted(records.items(), key=lambda item: item[1].date):
        notes = "; ".join(str(note) for note in record.notes.values())
        lines += [str(path), f"  {notes}", f"  {describe(record.schedule or record.default, record.default)}"]
    return "\n".join(lines)


def describe(schedule: Schedule, default: Schedule) -> str:
    """Say how a schedule differs from the default."""
    parts = []
    for name in (field.name for field in dataclasses.fields(schedule)):
        new, old = getattr(schedule, name), getattr(default, name)
        if name == "roles":
            before = {role.name: role for role in old}
            parts += [_role_change(role, before.get(role.name)) for role in new if role not in old]
        elif name == "rings":
            changed = [ring for ring in new if ring not in old]
            for ring in changed:
                step = (steps_in_use(ring, schedule) or ring.steps)[0]
                parts.append(f"{step} in {ring.depth}{' shared' * ring.shared} slots")
        elif new != old:
            parts.append(f"{name}={new!r}")
    return ", ".join(parts) or ("the default" if schedule == default else "fewer roles or rings")


def _role_change(role: Role, old: Role | None) -> str:
    changes = {"warps": f"{role.warps} warps", "registers": f"{role.registers or 'all'} registers"}
    changes["steps"] = "other steps" if old else "added"
    said = [text for name, text in changes.items() if not old or getattr(old, name) != getattr(role, name)]
    return f"{role.name}: {' '.join(said)}"
