"""Curves as a picture."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from .curves import Curve

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", ":", "-."]
MOST_CURVES = len(COLOURS) * len(DASHES)
MOST_PANELS = 64
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "svg.fonttype": "none",
    "svg.hashsalt": "rl",
}


@dataclass(frozen=True)
class Panel:
    task: str
    metric: str
    curves: dict[str, Curve]


def draw(panels: Sequence[Panel], x: str, title: str | None, columns: int, path: Path) -> None:
    """A label has one colour in all panels. Each legend stands under its panel, where it hides no curve."""
    labels = list(dict.fromkeys(label for panel in panels for label in panel.curves))
    rows = math.ceil(len(panels) / columns)
    legend_lines = max(sum(_legend(*entry).count("\n") + 1 for entry in p.curves.items()) for p in panels)
    with matplotlib.rc_context(_STYLE):
        size = max(4.4 * columns, 6), (3.2 + 0.19 * legend_lines) * rows + 0.3
        figure = Figure(figsize=size, layout="constrained")
        for number, panel in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(rows, columns, number), panel, x, labels)
        if title:
            figure.suptitle(_plain(title, 50 * columns), fontsize=12)
        if any(curve.runs > 1 for panel in panels for curve in panel.curves.values()):
            caption = "Interquartile mean over runs, with its 95% bootstrap interval"
            figure.supxlabel(caption, fontsize=8, color="0.4")
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _draw_panel(axes: Any, panel: Panel, x: str, labels: list[str]) -> None:
    lines = []
    for label, curve in panel.curves.items():
        dash, colour = divmod(labels.index(label) % MOST_CURVES, len(COLOURS))
        style = {"color": COLOURS[colour], "linestyle": DASHES[dash], "marker": "o" * (len(curve.x) < 4)}
        lines += axes.plot(curve.x, curve.middle, linewidth=1.6, **style)
        axes.fill_between(curve.x, curve.low, curve.high, color=COLOURS[colour], alpha=0.18, linewidth=0)
    axes.set(title=_plain(panel.task, 45), xlabel=_plain(x, 45), ylabel=_plain(panel.metric, 35))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    if axes.get_xlim()[1] >= 2000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    texts = [_legend(label, curve) for label, curve in panel.curves.items()]
    # Below the x label, which is a fixed number of points under the axes whatever their height.
    below = offset_copy(axes.transAxes, axes.figure, y=-32, units="points")
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below, "borderaxespad": 0}
    axes.legend(lines, texts, frameon=False, **place)


def _legend(label: str, curve: Curve) -> str:
    return f"{_plain(label, 45)} ({curve.runs} run{'s' * (curve.runs > 1)})"


def _plain(text: str, width: int) -> str:
    """At most four lines, without the control characters that SVG cannot hold."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, width, max_lines=4, placeholder=" ...", break_on_hyphens=False)
