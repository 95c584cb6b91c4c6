"""A run as Markdown."""

from __future__ import annotations

from .cases import PEERS, Case, Goal
from .results import OURS, CaseResult, HostCost, Run


def markdown(run: Run) -> str:
    parts = [run.machine]
    if run.ceilings:
        gemm, read = run.ceilings["GEMM"], run.ceilings["read"]
        parts.append(
            f"Medians of {run.rounds} round(s). Ceilings: GEMM {gemm:.0f} TFLOPS, read {read:.0f} GB/s."
        )
    for title in dict.fromkeys(_title(result.case) for result in run.cases):
        results = [result for result in run.cases if _title(result.case) == title]
        parts += [f"### {title}", _case_table(results)]
    if run.host:
        rows = [_host_row(cost) for cost in run.host]
        parts += ["### Host costs", _table(["What", "Measured", "Floor", "Target"], rows)]
    notes = _notes(run)
    return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)


def _title(case: Case) -> str:
    family = "MLA decode" if case.cache else "Decode" if case.is_decode else "Prefill"
    return f"{family} ({'GB/s of cache read' if case.counts_bytes else 'TFLOPS'})"


def progress_line(result: CaseResult) -> str:
    cells = [
        f"{name} {_speed(result, name)}" for name in result.outcomes if name != result.case.compared_case
    ]
    return f"{result.case.name}: {', '.join(cells)}"


def _case_table(results: list[CaseResult]) -> str:
    peers = [peer for peer in PEERS if any(peer in result.outcomes for result in results)]
    rows = [
        [
            result.case.name,
            str(result.case) if name == OURS else f"schedule {name}",
            _speed(result, name),
            *(_speed(result, peer) if name == OURS else "" for peer in peers),
            _goal(result, result.case.floor, name),
            _goal(result, result.case.target, name),
        ]
        for result in results
        for name in result.own_contenders
    ]
    return _table(["Case", "Shape", OURS, *(PEERS[peer] for peer in peers), "Floor", "Target"], rows)


def _speed(result: CaseResult, contender: str) -> str:
    outcome = result.outcomes.get(contender)
    if outcome is None:
        return ""
    if outcome.seconds is None:
        return "refuses"
    time = f" ({outcome.seconds * 1e6:.1f} us)" if result.case.is_decode or result.case.cache else ""
    return f"{'WRONG at ' if outcome.wrong else ''}{result.rate(contender):.0f}{time}"


def _goal(result: CaseResult, goal: Goal | None, contender: str) -> str:
    if goal is None:
        return ""
    ratio, met = result.ratio(goal, contender), result.met(goal, contender)
    verdict = {True: "met", False: "not met", None: "not measured"}[met]
    return f"{goal.ratio:.2f} {PEERS.get(goal.of, goal.of)}: {verdict}" + (f" ({ratio:.3f})" if ratio else "")


def _host_row(cost: HostCost) -> list[str]:
    def against(limit: float) -> str:
        verdict = "not measured" if cost.value is None else "met" if cost.value <= limit else "not met"
        return f"{limit:g} {cost.unit}: {verdict}"

    measured = "" if cost.value is None else f"{cost.value:.2f} {cost.unit}"
    return [cost.what, measured, against(cost.floor), against(cost.target)]


def _notes(run: Run) -> list[str]:
    cases_by_note: dict[str, list[str]] = {}
    for result in run.cases:
        for name, outcome in result.outcomes.items():
            if reason := outcome.refusal or outcome.wrong:
                cases_by_note.setdefault(f"{PEERS.get(name, name)}: {reason}", []).append(result.case.name)
    notes = [f"- {', '.join(cases)}, {note}" for note, cases in cases_by_note.items()]
    return notes + [f"- {cost.what}: {cost.refusal}" for cost in run.host if cost.refusal]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
