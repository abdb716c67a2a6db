"""The README's charts."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

WORKLOADS = ("batch 1, 128 in", "batch 8, 128 in", "batch 1, 2048 in")
SIZES = {"bf16": "bfloat16", "int8": "int8 and Q8_0", "int4": "int4 and Q4_0"}
RUNNERS = {"transformers": "#b0b0b0", "llama.cpp": "#707070", "optimum_gen": "#0068b5"}
SERVERS = {"llama-server": RUNNERS["llama.cpp"], "optimum_gen": RUNNERS["optimum_gen"]}


def draw_speed(figures: dict[str, float], machine: dict[str, str], path: Path) -> None:
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(WORKLOADS), sharey=True), WORKLOADS, strict=True):
        rates = {
            name: [rate for key, rate in figures.items() if key.startswith(f"{workload}: {name}")] for name in RUNNERS
        }
        best = {name: max(values) for name, values in rates.items() if values}
        _draw_bars(axes, f"{workload}, 128 out", best, "%.0f")
    _save(figure, f"Tokens per second on a CPU ({machine['processor']})", path)


def draw_weights(figures: dict[str, float], machine: dict[str, str], path: Path) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for rows, row in zip((1, 8), figure.subplots(2, len(SIZES), sharey=True, sharex="row"), strict=True):
        for axes, (size, title) in zip(row, SIZES.items(), strict=True):
            rates = {name: figures[f"{size}, batch {rows}: {name}, tokens/s"] for name in ("llama.cpp", "optimum_gen")}
            _draw_bars(axes, f"{title}, batch {rows}", rates, "%.0f")
    _save(figure, f"Tokens per second on a CPU ({machine['processor']})", path)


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
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
