"""Small line charts, as SVG. They hold numbers alone: the page writes every name."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

_POINTS = 400  # a longer curve is drawn as this many means, in a band from least to greatest
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 6),
    "grid.color": "#e8e8e8",
    "font.size": 9,
    "svg.fonttype": "none",
}


class Curve(NamedTuple):
    colour: str
    x: Float[np.ndarray, " n"]
    y: Float[np.ndarray, " n"]  # NaN leaves a gap
    error: Float[np.ndarray, " n"] | None = None
    style: str = "-"


def colour(number: int) -> str:
    return mpl.colors.to_hex(mpl.colormaps["tab20"]((2 * number + number // 10) % 20))


def chart(curves: Sequence[Curve], axis: str = "update") -> str:
    """An address that holds the whole image."""
    # NumPy warns of bins without a number.
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(4, 2.5))
        figure.subplots_adjust(0.16, 0.18, 0.96, 0.93)
        axes = figure.add_subplot(xlabel=axis)
        for shade, x, y, error, style in curves:
            if len(x) > _POINTS:
                bins = np.array_split(y, _POINTS)
                x, error = np.array(list(map(np.mean, np.array_split(x, _POINTS)))), None
                low, y, high = (
                    np.array(list(map(f, bins))) for f in (np.nanmin, np.nanmean, np.nanmax)
                )
                axes.fill_between(x, low, high, color=shade, alpha=0.15, linewidth=0)
            marks = "o" if len(x) <= 40 else ""
            axes.errorbar(x, y, error, fmt=marks + style, color=shade, lw=1.3, ms=3, capsize=2)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
