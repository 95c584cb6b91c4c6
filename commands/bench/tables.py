"""A run as Markdown: the tables of docs/performance.md, of which the first is the README's."""

from __future__ import annotations

from .cases import Case
from .lineup import OURS, PEERS
from .results import CaseResult, Run

HEADLINES = ("P3", "P6", "V2", "V4", "E7", "D1", "D3", "E1", "M2", "M2-fp8", "B3", "B8")
EVEN = 0.03  # ratios this near to 1 count as neither ahead nor behind


def markdown(run: Run) -> str:
    parts = [run.machine]
    if run.ceilings:
        gemm, read = run.ceilings["GEMM"], run.ceilings["read"]
        parts[0] += f"\nMedians of {run.rounds} round{'s' * (run.rounds > 1)}. "
        parts[0] += f"Ceilings: GEMM {gemm:,.0f} TFLOPS, read {read:,.0f} GB/s."
    parts += _comparisons(run.cases)
    for title in dict.fromkeys(_section(result.case) for result in run.cases):
        parts += [
            f"## {title}",
            _all_contenders([each for each in run.cases if _section(each.case) == title]),
        ]
    if run.host:
        rows = [
            [cost.what, "" if cost.value is None else f"{cost.value:.3g} {cost.unit}"] for cost in run.host
        ]
        parts += ["## Host costs", _table(["What", "Time"], rows)]
    if notes := _notes(run):
        parts += ["## Refused or wrong", "\n".join(notes)]
    return "\n\n".join(parts)


def progress_line(result: CaseResult) -> str:
    cells = [f"{name} {_figure(result, name)}" for name in result.outcomes]
    return f"{result.case.name}: {', '.join(cells)} {_unit(result.case)}; ratio {_ratio(result) or 'none'}"


def _comparisons(results: list[CaseResult]) -> list[str]:
    """The summary always holds the worst ratio, so that the choice of headlines cannot hide it."""
    ratios = {result.case.name: round(ratio, 2) for result in results if (ratio := result.ratio())}
    if not ratios:
        return []
    by_name = {result.case.name: result for result in results}
    ranked = sorted(ratios, key=ratios.__getitem__)
    behind = [name for name in ranked if ratios[name] < 1 - EVEN]
    ahead = [name for name in ranked if ratios[name] > 1 + EVEN]
    shown = dict.fromkeys([*(name for name in HEADLINES if name in by_name), ranked[0]])
    parts = [
        "## Summary",
        _against_the_best([by_name[name] for name in shown]),
        f"Of {len(ratios)} workloads that a peer runs, attnc is ahead of the best peer on {len(ahead)}, "
        f"within {EVEN:.0%} on {len(ratios) - len(ahead) - len(behind)}, and behind on {len(behind)}.",
    ]
    if behind:
        parts += ["## Where attnc is behind", _against_the_best([by_name[name] for name in behind])]
    return parts


def _against_the_best(results: list[CaseResult]) -> str:
    rows = [
        [
            result.case.title,
            str(result.case),
            f"{_figure(result, OURS)} {_unit(result.case)}",
            f"{PEERS[peer].title} {_figure(result, peer)}" if (peer := result.best_peer) else "None",
            _ratio(result),
        ]
        for result in results
    ]
    return _table(["Workload", "Shape", OURS, "Best peer", "Ratio"], rows)


def _all_contenders(results: list[CaseResult]) -> str:
    peers = [peer for peer in PEERS if any(peer in result.outcomes for result in results)]
    has_rates = not results[0].case.is_prefill  # a prefill's figure is its rate
    rows = [
        [
            result.case.name,
            *([result.case.title, str(result.case)] if name == OURS else [f"Schedule {name}", ""]),
            _figure(result, name),
            *(_peer_figure(result, peer) if name == OURS else "" for peer in peers),
            _ratio(result, name),
            *[f"{rate:,.0f} {result.unit}" if (rate := result.rate(name)) else ""] * has_rates,
        ]
        for result in results
        for name in result.own_contenders
    ]
    names = [OURS, *(PEERS[peer].title for peer in peers)]
    return _table(["Case", "Workload", "Shape", *names, "Ratio", *["attnc's rate"] * has_rates], rows)


def _section(case: Case) -> str:
    if case.listed:
        family = "Lists of tokens"
    elif case.is_prefill:
        family = "Masks and score functions" if case.has_user_function else "Prefill"
    else:
        family = "MLA decode" if case.cache else "Decode and serving steps"
    return f"{'Forward and backward' if case.trains else family}, in {_unit(case)}"


def _unit(case: Case) -> str:
    return "TFLOPS" if case.is_prefill else "µs"


def _figure(result: CaseResult, contender: str) -> str:
    outcome = result.outcomes[contender]
    if outcome.seconds is None:
        return "–"
    value = (result.rate(contender) or 0) if result.case.is_prefill else outcome.seconds * 1e6
    return f"{'WRONG at ' if outcome.wrong else ''}{value:,.{1 if value < 100 else 0}f}"


def _peer_figure(result: CaseResult, peer: str) -> str:
    if peer not in result.outcomes:
        return ""
    return f"**{_figure(result, peer)}**" if peer == result.best_peer else _figure(result, peer)


def _ratio(result: CaseResult, contender: str = OURS) -> str:
    ratio = result.ratio(contender)
    return f"{ratio:.2f}" if ratio else ""


def _notes(run: Run) -> list[str]:
    cases_by_note: dict[tuple[str, str], list[str]] = {}
    for result in run.cases:
        for name, outcome in result.outcomes.items():
            if reason := outcome.refusal or outcome.wrong:
                title = PEERS[name].title if name in PEERS else name
                cases_by_note.setdefault((title, reason), []).append(result.case.name)
    notes = [f"- {title} on {', '.join(cases)}: {reason}" for (title, reason), cases in cases_by_note.items()]
    return notes + [f"- {cost.what}: {cost.refusal}" for cost in run.host if cost.refusal]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
