"""Draw a run's ratios to the best peer. Needs matplotlib, and no GPU.

python benchmarks/chart.py RUN.json docs/performance.png    # from `attnc bench --json RUN.json`
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from attnc.commands.bench.lineup import PEERS

AHEAD, BEHIND = "#2a7ab0", "#e0a030"


def draw(run: dict[str, Any]) -> Figure:
    cases = sorted((case for case in run["cases"] if case["ratio"]), key=lambda case: case["ratio"])
    ratios = [case["ratio"] for case in cases]
    lengths = [ratio - 1 for ratio in ratios]

    figure = Figure(figsize=(8, 1 + 0.21 * len(cases)), layout="constrained")
    axes = figure.subplots()
    colors = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    bars = axes.barh([case["workload"] for case in cases], lengths, left=1, color=colors)
    labels = [f"{case['ratio']:.2f} {PEERS[case['best_peer']].title}" for case in cases]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(min(ratios) - 0.55, max(ratios) + 0.4), ylim=(-0.7, len(cases) - 0.3))
    axes.set_xlabel(f"attnc's speed over the best peer's, on one {run['machine'].partition(',')[0]}")
    axes.tick_params("y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


if __name__ == "__main__":
    run_path, chart_path = sys.argv[1:]
    draw(json.loads(Path(run_path).read_text())).savefig(chart_path, dpi=110)
