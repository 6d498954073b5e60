"""Quality against passes and against time: a curve for each policy, and a row for each category."""

import collections
import re
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pardec.evaluation.bench.metrics import Summary
from pardec.evaluation.bench.style import MAX_CATEGORIES, Plot, as_label, looks_of


def quality_plot(rows: Sequence[Summary]) -> Figure | None:
    """None unless some contender unmasks or differs from the baseline, and quality was measured."""
    by_accuracy = all(row.accuracy is not None for row in rows)
    field, name = ("accuracy", "accuracy") if by_accuracy else ("base_loss", "base model's loss")
    unmasks = any(row.passes_per_output and row.acceptance_by_depth is None for row in rows)
    differs = any(row.equal_to_baseline < row.outputs for row in rows)
    if not (unmasks or differs) or any(getattr(row, field) is None for row in rows):
        return None
    overall, *categories = dict.fromkeys(row.category for row in rows)
    categories = categories if 0 < len(categories) <= MAX_CATEGORIES else [overall]
    looks = looks_of(_family(row, rows) for row in rows)
    baseline = rows[0].contender

    legend_height = 0.17 * ((len(looks) + 1) // 2)
    figure = Plot(1.5 + 1.2 * len(categories) + legend_height)
    grid = figure.subplots(len(categories), 2, sharex="col", sharey="row", squeeze=False)
    lines = {}
    for category, (by_passes, by_time) in zip(categories, grid, strict=True):
        curves = collections.defaultdict(list)
        for row in (row for row in rows if row.category == category):
            curves[_family(row, rows)].append(row)
        for family, own in curves.items():
            for axes, cost, scale in ((by_passes, "passes_per_output", 1), (by_time, "seconds_per_output", 1e3)):
                points = sorted((scale * getattr(r, cost), getattr(r, field)) for r in own if getattr(r, cost))
                style = {"markersize": 6 if family == baseline else 4, "linewidth": 1, "clip_on": False}
                if points:
                    (lines[family],) = axes.plot(*zip(*points, strict=True), **style, **looks[family])
        if by_accuracy:  # or a point's difference would fill the picture
            by_passes.set_ylim(0, min(1, 1.1 * max(row.accuracy or 0 for row in rows)) or 1)
            by_passes.yaxis.set_major_formatter(PercentFormatter(1))
        by_passes.set_ylabel(name if len(categories) == 1 else f"{as_label(category, 20, lines=1)}\n{name}")
    for axes in grid.flat:
        axes.grid()
        axes.set_xlim(left=0)
    grid[-1, 0].set_xlabel("passes per answer")
    grid[-1, 1].set_xlabel(f"milliseconds per answer, at batch {rows[0].batch_size}")
    labels = [as_label(family, 52) for family in lines]
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=2)
    return figure


def _family(row: Summary, rows: Sequence[Summary]) -> str:
    """Contenders that differ only in numbers lie on one curve. The baseline stands alone."""
    is_baseline = row.contender == rows[0].contender
    return row.contender if is_baseline else re.sub(r"(?<=[=:])[-+.0-9e]+(?=$|[,: ])", "N", row.contender)
