"""Draw a run's speeds against their targets. Needs matplotlib, and no GPU.

python benchmarks/chart.py RUN.json docs/performance.png    # from `attnc bench --json RUN.json`
"""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attnc.commands.bench.cases import PEERS

MET, SHORT = "#2a7ab0", "#e0a030"


def draw(run: dict[str, Any]) -> Figure:
    goals = {case["name"]: case["target"] for case in run["cases"] if re.fullmatch(r"[PVDM]\d", case["name"])}
    labels = [f"{name}, against {PEERS.get(goal['of'], goal['of'])}" for name, goal in goals.items()]
    measured, targets = ([goal[key] for goal in goals.values()] for key in ("measured", "ratio"))

    figure = Figure(figsize=(7.5, 6.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, measured, color=[MET if goal["met"] else SHORT for goal in goals.values()])
    ticks = axes.scatter(targets, labels, marker="|", s=190, color="black", zorder=2, label="Target")
    for row, (ratio, target) in enumerate(zip(measured, targets)):
        axes.text(max(ratio, target) + 0.03, row, f"{ratio:.3f}", va="center", fontsize=9)
    axes.set(xlabel="attnc's speed, as a multiple of the other's", ylim=(len(labels) - 0.4, -0.6))
    axes.set_title(run["machine"], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        handles=[Patch(color=MET, label="Met"), Patch(color=SHORT, label="Short"), ticks], frameon=False
    )
    return figure


if __name__ == "__main__":
    run_path, chart_path = sys.argv[1:]
    draw(json.loads(Path(run_path).read_text())).savefig(chart_path, dpi=110)
