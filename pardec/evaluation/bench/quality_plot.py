"""Quality against passes and against time: a curve for each policy, and a row for each category."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pardec.evaluation.bench.intervals import Estimate
from pardec.evaluation.bench.metrics import Summary
from pardec.evaluation.bench.style import Plot, as_label, looks_of
from pardec.evaluation.bench.tables import MAX_CATEGORIES

NUMBER = re.compile(r"(?<=[=:])[-+.0-9e]+(?=$|[,: ])")
MEASURES = {"accuracy": "accuracy", "base_loss": "base model's loss"}


def quality_plot(rows: Sequence[Summary]) -> Figure | None:
    """Returns the figure, or None unless the contenders' outputs can differ and their quality was measured."""
    measure = next(
        (name for name in (*rows[0].scores, *MEASURES) if all(name in _estimates(row) for row in rows)), None
    )
    unmasks = any(row.passes_per_output and row.acceptance_by_depth is None for row in rows)
    differs = any(row.equal_to_baseline < row.outputs or row.setting for row in rows)
    if not (unmasks or differs) or measure is None:
        return None
    overall, *categories = dict.fromkeys(row.category for row in rows)
    categories = categories if 0 < len(categories) <= MAX_CATEGORIES else [overall]
    looks = looks_of(_family(row, rows) for row in rows)
    costs = {"passes_per_output": (1.0, "passes per answer")}
    if rows[0].seconds_per_output:
        costs["seconds_per_output"] = (1e3, f"milliseconds per answer, at batch {rows[0].batch_size}")

    legend_height = 0.17 * ((len(looks) + 1) // 2)
    figure = Plot(1.5 + 1.2 * len(categories) + legend_height)
    grid = figure.subplots(len(categories), len(costs), sharex="col", sharey="row", squeeze=False)
    lines = {}
    for category, panels in zip(categories, grid, strict=True):
        curves = collections.defaultdict(list)
        for row in (row for row in rows if row.category == category):
            curves[_family(row, rows)].append(row)
        for axes, (cost, (scale, _)) in zip(panels, costs.items(), strict=True):
            for family, own in curves.items():
                if points := [(scale * getattr(row, cost), row) for row in own if getattr(row, cost)]:
                    lines[family] = _curve(axes, sorted(points, key=lambda point: point[0]), measure, looks[family])
        if measure == "accuracy":  # or a point's difference would fill the picture
            highest = max(row.intervals[measure].high or row.intervals[measure].value for row in rows)
            panels[0].set_ylim(0, min(1, 1.1 * highest) or 1)
            panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        name = as_label(MEASURES.get(measure, measure), 20, lines=1)
        panels[0].set_ylabel(name if len(categories) == 1 else f"{as_label(category, 20, lines=1)}\n{name}")
    for axes in grid.flat:
        axes.grid()
        axes.set_xlim(left=0)
    for axes, (_, label) in zip(grid[-1], costs.values(), strict=True):
        axes.set_xlabel(label)
    cut_off = max(row.cut_off / row.outputs for row in rows if row.category == overall)
    if cut_off and measure != "base_loss":
        figure.suptitle(f"Up to {cut_off:.0%} of the answers were cut off by the limit.", size=8)
    labels = [as_label(family, 52) for family in lines]
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=2)
    return figure


def _estimates(row: Summary) -> dict[str, Estimate]:
    return row.intervals | row.scores


def _curve(axes: Any, points: Sequence[tuple[float, Summary]], measure: str, look: Mapping[str, Any]) -> Any:
    """Draws points with their 95% intervals, each labelled with the numbers in which it differs from the others."""
    values = [_estimates(row)[measure].value for _, row in points]
    (line,) = axes.plot([cost for cost, _ in points], values, markersize=4, linewidth=1, clip_on=False, **look)
    numbers = [NUMBER.findall(row.contender) for _, row in points]
    varies = [len(set(column)) > 1 for column in zip(*numbers, strict=False)]
    for (cost, row), own, rise in zip(points, numbers, itertools.cycle((3, -8)), strict=False):
        value, low, high = _estimates(row)[measure]
        if low is not None:
            axes.vlines(cost, low, high, color=look["color"], linewidth=0.7, alpha=0.6)
        if label := ", ".join(number for number, is_swept in zip(own, varies, strict=False) if is_swept):
            axes.annotate(label, (cost, value), (3, rise), textcoords="offset points", size=6, color=look["color"])
    return line


def _family(row: Summary, rows: Sequence[Summary]) -> str:
    """Names the curve of contenders that differ only in numbers. The baseline stands alone, unless it is swept."""
    is_baseline = row.contender == rows[0].contender and not row.setting
    family = NUMBER.sub("N", row.contender)
    has_kin = any(other.contender != row.contender and NUMBER.sub("N", other.contender) == family for other in rows)
    return family if has_kin and not is_baseline else row.contender
