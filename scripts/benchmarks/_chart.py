"""The README's chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

WORKLOADS = ("batch 1, 128 in", "batch 8, 128 in", "batch 1, 2048 in")
RUNNERS = {"transformers": "#b0b0b0", "llama.cpp": "#707070", "optimum_gen": "#0068b5"}


def draw(figures: dict[str, float], machine: dict[str, str], path: Path) -> None:
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(WORKLOADS), sharey=True), WORKLOADS, strict=True):
        rates = {
            name: [rate for key, rate in figures.items() if key.startswith(f"{workload}: {name}")] for name in RUNNERS
        }
        best = {name: max(values) for name, values in rates.items() if values}
        axes.bar_label(
            axes.barh(list(best), list(best.values()), color=[RUNNERS[name] for name in best]), fmt="%.0f", padding=3
        )
        axes.set_title(f"{workload}, 128 out", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Tokens per second on a CPU ({machine['processor']})", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
