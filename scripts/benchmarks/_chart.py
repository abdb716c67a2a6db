"""The README's charts."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

WORKLOADS = {"batch1": "batch 1", "batch8": "batch 8", "prompt128": "prompt of 128", "prompt2048": "prompt of 2,048"}
SIZES = {"bf16": "16 bits", "int8": "8 bits", "int4": "4 bits"}
RUNNERS = {"ONNX-Runtime": "#b0b0b0", "OpenVINO": "#909090", "llama.cpp": "#707070", "optimum_gen": "#0068b5"}
SERVERS = {"llama-server": RUNNERS["llama.cpp"], "optimum_gen": RUNNERS["optimum_gen"]}


def draw_speed(figures: dict[str, float], machine: dict[str, str], path: Path) -> None:
    """The first model of the run."""
    model = next(key.partition(", ")[0] for key in figures if key.endswith("tokens/s"))
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    grid = figure.subplots(len(SIZES), len(WORKLOADS), sharex="col")
    for row, (size, size_title) in zip(grid, SIZES.items(), strict=True):
        for axes, (workload, title) in zip(row, WORKLOADS.items(), strict=True):
            keys = {name: f"{model}, {size}, {workload}: {name}, tokens/s" for name in RUNNERS}
            rates = {name: figures[key] for name, key in keys.items() if key in figures}
            _draw_bars(axes, f"{size_title}, {title}", rates, "%.0f")
            axes.tick_params(labelleft=axes is row[0])
    _save(figure, f"Tokens per second of the {model} model on a CPU ({machine['processor']})", path)


def draw_serving(figures: dict[str, float], machine: dict[str, str], path: Path) -> None:
    labels = list(dict.fromkeys(key.partition(": ")[0] for key in figures))
    rates = [label for label in labels if label.endswith("tokens/s")]
    rows = {"More is better": rates, "Less is better": [label for label in labels if label not in rates]}
    rows = {heading: row for heading, row in rows.items() if row}
    figure = Figure(figsize=(9, 0.4 + 1.4 * len(rows)), layout="constrained")
    for part, (heading, row) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        part.suptitle(heading, x=0.005, ha="left", fontsize=9, color=RUNNERS["llama.cpp"])
        for axes, label in zip(part.subplots(1, len(row), sharey=True, squeeze=False).flat, row, strict=True):
            values = {name: figures[f"{label}: {name}"] for name in SERVERS if f"{label}: {name}" in figures}
            _draw_bars(axes, label, values, "%.0f" if label in rates else "%.3g")
    _save(figure, f"Serving on a CPU ({machine['processor']})", path)


def _draw_bars(axes: Any, title: str, values: dict[str, float], number_format: str) -> None:
    bars = axes.barh(list(values), list(values.values()), color=[(RUNNERS | SERVERS)[name] for name in values])
    axes.bar_label(bars, fmt=number_format, padding=3)
    axes.set_title(title, fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
