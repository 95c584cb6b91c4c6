"""Check the cycle model against a Hopper run, or estimate Blackwell's schedules with it. Needs no GPU.

python benchmarks/cycle_model.py check RUN.json       # from `attnc bench --json RUN.json`, of the same commit
python benchmarks/cycle_model.py blackwell [CASE ...]
python benchmarks/cycle_model.py roofline [CASE ...] [--target TARGET]
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from machine_code import ALL_CASES

import attnc
from attnc.commands.bench.cases import Case
from attnc.commands.bench.lineup import OURS
from attnc.commands.bench.specs import situation_of, spec_of
from attnc.commands.explain.cycles import CARDS, UNITS, Card, Estimate, estimate
from attnc.commands.explain.stages import Inputs
from attnc.commands.explain.structure import structure_of
from attnc.commands.explain.tables import Tables
from attnc.commands.explain.tiles import classify
from attnc.compiler.cache import load_or_compile

# One case for each shape of schedule, and for each kind of work in the softmax.
FAMILIES = (
    *("P1", "P3", "P5", "P6", "P7", "V2", "V3"),
    *("D1", "D1-fp8", "D5", "D6"),
    *("M1", "M2", "M1-fp8", "M2-fp8", "M1-656"),
)
ROOFLINE = (
    *("P3", "P6", "F2", "D1", "D1-fp8", "D1-nvfp4", "D1-page1"),
    *("M1", "M2", "M2-fp8", "M1-656", "MLA-fp8_flashmla-128", "S1", "S3"),
)
POLYNOMIAL_SHARES = (0.0, 0.125, 0.25, 0.375, 0.5)


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heads(*heads: str) -> None:
    print_row(*heads)
    print("|---" * len(heads) + "|")


def entry_of(case: Case, card: Card) -> tuple[Inputs, Tables]:
    """The entry that the case's call gets."""
    kernel = attnc.compile(spec_of(case), card.target)
    variant = kernel._entries.choose(situation_of(case, card.sms))
    return Inputs(*kernel._entries.inputs(variant)), Tables(kernel._sources, {})


def predict(case: Case, card: Card) -> tuple[Estimate, float]:
    """Return the seconds too, with the trips dealt evenly to the SMs and nothing else taking any time."""
    inputs, tables = entry_of(case, card)
    found, work = estimate(*inputs, q_len=case.q_len, card=card), structure_of(inputs).work
    lengths = Counter(zip(case.q_lens, case.kv_lens)).items()
    trips = sum(count * classify(inputs, *pair, 0, tables).trips for pair, count in lengths)
    cycles = trips * work.head_blocks * work.ctas * found.cycles[found.limit] / card.sms
    return found, cycles / (card.mhz * 1e6)


def check(run: dict[str, Any]) -> None:
    card = next((card for card in CARDS if card.name in run["machine"]), None)
    if card is None:
        raise SystemExit(f"there are no rates for {run['machine']}")
    print(f"{run['machine']}\n")
    print_heads("Case", "MHz", "Limit", "Predicted, µs", "Measured, µs", "Error")
    errors = []
    for result in run["cases"]:
        ours, case = result["contenders"][OURS], ALL_CASES[result["name"]]
        # The model counts the forward tiles that a mask leaves, and cannot know what lists will name.
        if not ours["seconds"] or ours["wrong"] or case.trains or case.listed or case.has_block_mask:
            continue
        clock = ours.get("sm_mhz")
        mhz = statistics.median(clock) if clock and isinstance(clock, list) else clock or card.mhz
        found, seconds = predict(case, replace(card, mhz=mhz))
        errors.append(seconds / ours["seconds"] - 1)
        times = (f"{1e6 * each:,.1f}" for each in (seconds, ours["seconds"]))
        label = f"{mhz:,.0f}" + ("" if clock else ", assumed")
        print_row(result["name"], label, UNITS[found.limit], *times, f"{errors[-1]:+.0%}")
    if errors:
        median, lowest, highest = statistics.median(errors), min(errors), max(errors)
        print(f"\nThe median error is {median:+.0%}, and the errors go from {lowest:+.0%} to {highest:+.0%}.")


def alternatives(default: attnc.Schedule) -> Iterator[dict[str, Any]]:
    yield from (
        {"polynomial_share": share} for share in POLYNOMIAL_SHARES if share != default.polynomial_share
    )
    for field in ("key_rows", "query_rows"):
        for rows in (getattr(default, field) // 2, getattr(default, field) * 2):
            # Heads that filled the tile go on filling it.
            is_filled = field == "query_rows" and default.packed_heads == default.query_rows
            yield {field: rows, "packed_heads": rows} if is_filled else {field: rows}
    yield {"ctas": 2, "work_queue": "static"} if default.ctas == 1 else {"ctas": 1}


def blackwell(names: list[str]) -> None:
    card = next(card for card in CARDS if card.target == "sm_100a")
    print("Estimated cycles for one trip of the key loop, from published rates. No B200 has run attnc.")
    print("Alternatives that the compiler refuses, or that spill, are left out.\n")
    print_heads(
        "Case", "Schedule", *(unit.capitalize() for unit in UNITS.values()), "Time, against the default"
    )
    for name in names:
        case = ALL_CASES[name]
        (problem, target, default), _ = entry_of(case, card)
        baseline = estimate(problem, target, default, q_len=case.q_len)
        for changes in ({}, *alternatives(default)):
            try:
                schedule = default.replace(**changes)
                found = estimate(problem, target, schedule, q_len=case.q_len)
            except attnc.Error:
                continue
            if changes and load_or_compile(problem, target, schedule).report.spill_bytes:
                continue
            label = ", ".join(f"{field}={value}" for field, value in changes.items())
            tile = f"{default.row_tiles} × {default.query_rows} × {default.key_rows}"
            cells = (
                f"**{n:,.0f}**" if unit == found.limit else f"{n:,.0f}" for unit, n in found.cycles.items()
            )
            ratio = f"{found.per_pair / baseline.per_pair:.2f}"
            print_row(name, label or f"default: {tile}, share {default.polynomial_share}", *cells, ratio)


def roofline(names: list[str], target: str) -> None:
    card = next(card for card in CARDS if card.target == target)
    print(f"Estimates for a {card.name}'s default schedules. No Blackwell card has run attnc.\n")
    print_heads("Case", "Workload", "Tile", "Limit", "Cycles for 1,000 pairs", "Share of the roofline")
    for name in names:
        case = ALL_CASES[name]
        inputs, _ = entry_of(case, card)
        found, schedule = estimate(*inputs, q_len=case.q_len, card=card), inputs.schedule
        rows = schedule.query_rows * schedule.row_tiles * schedule.ctas
        cache = f", `{case.cache}`" if case.cache else ""
        figures = f"{1000 * found.per_pair:,.0f}", f"{found.roofline_share:.2f}"
        title = f"MLA, {case.q_heads} heads{cache}" if cache else case.title
        title += ", listed" * bool(case.listed)
        print_row(name, title, f"{rows} × {schedule.key_rows}", UNITS[found.limit], *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check").add_argument("run", type=Path)
    commands.add_parser("blackwell").add_argument("cases", nargs="*", default=FAMILIES)
    shares = commands.add_parser("roofline")
    shares.add_argument("cases", nargs="*", default=ROOFLINE)
    shares.add_argument("--target", default="sm_100a", choices=[card.target for card in CARDS])
    arguments = parser.parse_args()
    if arguments.command == "check":
        check(json.loads(arguments.run.read_text()))
    elif unknown := set(arguments.cases) - set(ALL_CASES):
        parser.error(f"there is no case {min(unknown)}; use any of {', '.join(ALL_CASES)}")
    elif arguments.command == "roofline":
        roofline(arguments.cases, arguments.target)
    else:
        blackwell(arguments.cases)


if __name__ == "__main__":
    main()
