"""The benchmark's figures, as PDF for papers and PNG for a quick look."""

import dataclasses
import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, ScalarFormatter

from pardec.evaluation.bench.metrics import OVERALL, Summary
from pardec.evaluation.bench.quality_plot import quality_plot
from pardec.evaluation.bench.style import GREY, Plot, as_label, looks_of, styled
from pardec.evaluation.bench.tables import MAX_CATEGORIES, full_name
from pardec.system.storage import write_whole

MAX_DEPTH = 16

Looks = Mapping[str, Mapping[str, Any]]
NEEDS = {
    "speed": "timings",
    "pass_cost": "timings",
    "acceptance": "a strategy whose drafts were accepted",
    "categories": f"a strategy besides the baseline, and prompts of 2 to {MAX_CATEGORIES} categories, timed",
    "quality": "unmasking or outputs that differ from the baseline's, and answers or a model to judge them by",
    "batch_size": "a sweep of batch_size, and timings",
}


def draw(name: str, summaries: Sequence[Summary], pass_cost: Mapping[str, Any]) -> Figure | None:
    """Returns the plot of that name, or None if the run lacks what it `NEEDS`."""
    summaries = [dataclasses.replace(row, contender=full_name(row)) for row in summaries]
    overall = [row for row in summaries if row.category == OVERALL and row.tokens_per_second]
    looks = looks_of(row.contender for row in summaries)
    smallest = [row for row in summaries if row.batch_size == min(row.batch_size for row in summaries)]
    plots: dict[str, Callable[[], Figure | None]] = {
        "speed": lambda: _speed(overall, looks),
        "pass_cost": lambda: _pass_cost(pass_cost, overall, looks),
        "acceptance": lambda: _acceptance([row for row in smallest if row.category == OVERALL], looks),
        "categories": lambda: _categories([row for row in smallest if row.category != OVERALL], looks),
        "quality": lambda: quality_plot(smallest),
        "batch_size": lambda: _batch_size(overall, looks),
    }
    if not overall and name not in ("acceptance", "quality"):
        return None
    with styled():
        return plots[name]()


def save_plots(summaries: Sequence[Summary], pass_cost: Mapping[str, Any], folder: Path) -> None:
    for name in NEEDS:
        if figure := draw(name, summaries, pass_cost):
            for extension in ("pdf", "png"):
                image = io.BytesIO()
                figure.savefig(image, format=extension, dpi=200)
                write_whole(folder / f"{name}.{extension}", image.getvalue())


def _figure(height: float) -> tuple[Figure, Any]:
    figure = Plot(height)
    return figure, figure.subplots()


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> Figure:
    labels = [as_label(label, 34) for _, label in entries]
    figure.set_figheight(
        max(figure.get_figheight(), 0.4 + sum(0.06 + 0.14 * len(each.splitlines()) for each in labels))
    )
    figure.legend([handle for handle, _ in entries], labels, loc="outside right upper")
    return figure


def _name(row: Summary, rows: Sequence[Summary]) -> str:
    return as_label(row.contender + (f", batch {row.batch_size}" if any(r.batch_size != 1 for r in rows) else ""), 44)


def _interval(row: Summary) -> list[list[float]]:
    """Returns how far the interval reaches below and above the speed-up."""
    if row.speed_up is None or row.speed_up_low is None or row.speed_up_high is None:
        return [[0], [0]]
    return [[max(0, row.speed_up - row.speed_up_low)], [max(0, row.speed_up_high - row.speed_up)]]


def _powers_of_two(axes: Any, ticks: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks)
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())


def _speed(rows: Sequence[Summary], looks: Looks) -> Figure:
    names = [_name(row, rows) for row in rows]
    lines = max((len(name.splitlines()) for name in names), default=1)
    figure, axes = _figure(0.7 + (0.11 + 0.15 * lines) * len(rows))
    for place, row in enumerate(rows):
        speed = row.tokens_per_second or 0
        speed_up = row.speed_up or 1
        error = np.array(_interval(row)) * speed / speed_up
        axes.barh(place, speed, 0.7, color=looks[row.contender]["color"], xerr=error, error_kw={"linewidth": 0.9})
        text = f"{speed:.1f} ({speed_up:.2f}\N{MULTIPLICATION SIGN})"
        axes.annotate(text, (speed + error[1, 0], place), (4, 0), textcoords="offset points", va="center", size=8)
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel="decode tokens/s (speed-up, with its 95% interval)", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.28)
    axes.grid(axis="x")
    return figure


def _pass_cost(cost: Mapping[str, Any], rows: Sequence[Summary], looks: Looks) -> Figure:
    """Plots a step's time by width. Each strategy stands at its mean width and its own time per pass."""
    measured = [row for row in rows if row.batch_pass_positions]
    figure, axes = _figure(3.0)
    (curve,) = axes.plot(cost["widths"], 1e3 * np.array(cost["seconds"]), color="black", marker=".", linewidth=1.2)
    limit = axes.axhline(1e3 * cost["read_seconds"], color=GREY, linestyle="--", linewidth=1)
    bandwidth = cost["weight_bytes"] / cost["read_seconds"] / 1e9
    entries = [
        (curve, f"a whole step, {cost['cached_tokens']} tokens cached"),
        (limit, f"memory limit: reading the weights at {bandwidth:.0f} GB/s"),
    ]
    for row in measured:
        point = row.batch_pass_positions, 1e3 * (row.batch_pass_seconds or math.nan)
        marker = axes.scatter(*point, s=30, zorder=3, **looks[row.contender])
        if row.batch_size == measured[0].batch_size:
            entries.append((marker, row.contender))
        else:
            axes.annotate(f"batch {row.batch_size}", point, (5, -3), textcoords="offset points", size=6, color=GREY)
    _powers_of_two(axes, cost["widths"])
    axes.set(xlabel="positions in a pass", ylabel="milliseconds per pass", ylim=(0, None))
    axes.grid()
    return _legend(figure, entries)


def _acceptance(rows: Sequence[Summary], looks: Looks) -> Figure | None:
    curves = {row.contender: row.acceptance_by_depth[:MAX_DEPTH] for row in rows if row.acceptance_by_depth}
    if not curves:
        return None
    figure, axes = _figure(2.8)
    lines = []
    for name, shares in curves.items():
        (line,) = axes.plot(
            range(1, len(shares) + 1), shares, markersize=4, linewidth=1.2, clip_on=False, **looks[name]
        )
        lines.append((line, name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="depth of the draft", ylabel="share of passes that accept it", ylim=(0, None))
    axes.grid()
    return _legend(figure, lines)


def _categories(rows: Sequence[Summary], looks: Looks) -> Figure | None:
    categories = list(dict.fromkeys(row.category for row in rows))
    baseline, *names = looks
    if not names or not categories or len(categories) > MAX_CATEGORIES:
        return None
    figure, axes = _figure(2.9)
    entries = {baseline: axes.axhline(1, color=GREY, linestyle="--", linewidth=1)}
    for row in rows:
        if row.contender != baseline:
            place = categories.index(row.category) + 0.7 * ((names.index(row.contender) + 0.5) / len(names) - 0.5)
            style = {"markersize": 3.5, "linewidth": 0.8, "linestyle": "none", **looks[row.contender]}
            entries[row.contender] = axes.errorbar(place, row.speed_up or math.nan, _interval(row), **style)
    for place in range(1, len(categories), 2):
        axes.axvspan(place - 0.5, place + 0.5, color="#f3f4f6", zorder=0, linewidth=0)
    labels = [as_label(category, 24, lines=1) for category in categories]
    axes.set_xticks(
        range(len(categories)), labels, rotation=25 if len(labels) < 7 else 50, ha="right", rotation_mode="anchor"
    )
    axes.set(ylabel="speed-up, with its 95% interval", ylim=(0, None), xlim=(-0.5, len(categories) - 0.5))
    axes.grid(axis="y")
    return _legend(figure, [(handle, name) for name, handle in entries.items()])


def _batch_size(rows: Sequence[Summary], looks: Looks) -> Figure | None:
    sizes = sorted({row.batch_size for row in rows})
    if len(sizes) < 2:
        return None
    figure, axes = _figure(2.8)
    lines = []
    for name, look in looks.items():
        if points := sorted((row.batch_size, row.tokens_per_second) for row in rows if row.contender == name):
            lines.append((axes.plot(*zip(*points, strict=True), markersize=4, linewidth=1.2, **look)[0], name))
    _powers_of_two(axes, sizes)
    axes.set(xlabel="batch size", ylabel="decode tokens/s, all rows", ylim=(0, None))
    axes.grid()
    return _legend(figure, lines)
