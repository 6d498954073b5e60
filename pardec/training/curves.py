"""A run's metrics as a picture, and for TensorBoard."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pardec.errors import UsageError

Record = Mapping[str, Any]
UNPLOTTED = ("format_version", "step", "seconds")
COLUMNS = 4


def _numbers(record: Record) -> dict[str, float]:
    return {name: value for name, value in record.items() if isinstance(value, float) and name not in UNPLOTTED}


def plot(records: Sequence[Record]) -> bytes:
    """Returns a PNG with a panel for each metric."""
    from matplotlib.figure import Figure

    logged = dict.fromkeys(name for record in records for name in _numbers(record))
    names = [name for name in logged if not name.endswith("_before")]
    rows = math.ceil(len(names) / COLUMNS)
    columns = min(len(names), COLUMNS)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="step")
        axes.set_title(name.replace("_", " "), parse_math=False)
        for split, style in (
            ("train", {"color": "C0", "linewidth": 0.8}),
            ("held_out", {"color": "C1", "marker": "o"}),
        ):
            if points := [(each["step"], each[name]) for each in records if each["split"] == split and name in each]:
                axes.plot(*zip(*points, strict=True), label=split.replace("_", " "), **style)
        if before := [record[f"{name}_before"] for record in records if f"{name}_before" in record]:
            axes.axhline(before[0], color="grey", linestyle="--", label="base model")
        axes.set_xlim(left=0)
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


class Board:
    """Writes metrics for TensorBoard, and drops those that an earlier try wrote from `first_step` on."""

    def __init__(self, folder: Path, first_step: int):
        self._writer = self.library().SummaryWriter(str(folder), purge_step=first_step)

    @staticmethod
    def library() -> Any:
        try:
            import tensorboardX
        except ImportError:
            raise UsageError("--config.tensorboard needs a library. Run `pip install tensorboardX`.") from None
        return tensorboardX

    def add(self, record: Record) -> None:
        for name, value in _numbers(record).items():
            self._writer.add_scalar(f"{name}/{record['split']}", value, record["step"])

    def close(self) -> None:
        self._writer.close()
