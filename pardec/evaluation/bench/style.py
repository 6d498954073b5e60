"""What the plots share."""

import contextlib
import functools
import io
import itertools
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from rich.cells import cell_len

from pardec.evaluation.bench.tables import one_line

WIDTH = 6.5  # inches: a page's text
GREY = "#6b7280"
# Okabe and Ito's colours, which readers with colour blindness can tell apart; markers serve in black and white.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#B8A900")
MARKERS = "osD^vP"
CJK_FONTS = "Noto Sans CJK|Source Han Sans|WenQuanYi|Droid Sans Fallback|PingFang|Hiragino Sans|Arial Unicode"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a $ in a name is a $
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE | {"font.family": list(_fonts())}):
        yield


def as_label(text: str, width: int, lines: int = 3) -> str:
    """Wraps a name, and cuts out its middle if it is too long. A character that no font has is shown by its code."""
    fonts = _fonts().values()
    text = "".join(
        character if any(ord(character) in font for font in fonts) else f"\\u{ord(character):04x}"
        for character in one_line(text)
    )
    width = round(width * len(text) / max(cell_len(text), 1))
    half = (width * lines - 1) // 2
    text = text if len(text) <= width * lines else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
    return textwrap.fill(text, width)


@functools.cache
def _fonts() -> dict[str, Collection[int]]:
    """Returns matplotlib's own font and the installed ones for Chinese, Japanese and Korean, with their characters."""
    installed = sorted({font.name for font in font_manager.fontManager.ttflist if re.match(CJK_FONTS, font.name)})
    names = ["DejaVu Sans", *installed]
    return {name: font_manager.get_font(font_manager.findfont(name)).get_charmap() for name in names}


class Plot(Figure):
    """Keeps its style wherever it is saved, and displays in a notebook that has not set up pyplot."""

    def __init__(self, height: float):
        super().__init__(figsize=(WIDTH, height), layout="constrained")

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def looks_of(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Returns a colour and a marker for each name. The first is the baseline, and is grey."""
    baseline, *others = dict.fromkeys(names)
    styles = zip(others, itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    return {baseline: {"color": GREY, "marker": "X"}} | {name: {"color": c, "marker": m} for name, c, m in styles}
