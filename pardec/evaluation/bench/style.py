"""What the plots share."""

from typing import Any

WIDTH = 6.5  # inches: a page's text
MAX_CATEGORIES = 12
GREY = "#6b7280"
# Okabe and Ito's colours, which readers with colour blindness can tell apart; markers serve in black and white.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#B8A900")
MARKERS = "osD^vP"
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
