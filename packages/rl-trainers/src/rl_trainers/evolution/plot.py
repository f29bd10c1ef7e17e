"""A picture of a population: who descends from whom, and each gene over time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from .genes import Gene, Hyperparameter
from .member import Member

_COLUMNS = 4
_STYLES = {
    "given": ("#000000", "s"),
    "drawn": ("#56b4e9", "s"),
    "elite": ("#000000", "o"),
    "kept": ("#999999", "o"),
    "none": ("#999999", "P"),
    "hyperparameters": ("#0072b2", "o"),
    "architecture": ("#009e73", "^"),
    "activation": ("#cc79a7", "D"),
    "weights": ("#e69f00", "v"),
}
_WINNER = "#d55e00"


def draw(history: list[list[Member]], fittest: Member, genes: Sequence[Gene], title: str, path: Path) -> None:
    members = {member.name: member for generation in history for member in generation if member.scores}
    line = [fittest]
    while (parent := members.get(line[-1].parent or "")) is not None:
        line.append(parent)
    varied = [name for name in fittest.genes if len({str(m.genes.get(name)) for m in members.values()}) > 1]
    rows = -(-len(varied) // _COLUMNS)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(12, 4.5 + 2.2 * rows), layout="constrained")
        grid = figure.add_gridspec(1 + rows, _COLUMNS, height_ratios=[2] + [1] * rows)
        top = figure.add_subplot(grid[0, :])
        _family_tree(top, members, line, lambda member: member.scores[-1], 30)
        top.set(title=title, ylabel="mean return", xlabel="steps of each member")
        handles, _ = top.get_legend_handles_labels()
        handles.append(Line2D([], [], color=_WINNER, linewidth=2, label="line of the fittest"))
        top.legend(handles=handles, title="made by", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for number, name in enumerate(varied):
            axes = figure.add_subplot(grid[1 + number // _COLUMNS, number % _COLUMNS])
            _gene(axes, name, next((gene for gene in genes if gene.name == name), None), members, line)
        figure.savefig(path, dpi=110)


def _gene(axes: Any, name: str, gene: Gene | None, members: dict[str, Member], line: list[Member]) -> None:
    values = [member.genes.get(name, "") for member in members.values()]
    axes.set_title(name)
    if not all(isinstance(value, int | float) for value in values):
        # Lists of widths go in the order of their sums.
        ordered = sorted(
            values, key=lambda each: (sum(each) if isinstance(each, list | tuple) else 0, _text(each))
        )
        labels = list(dict.fromkeys(map(_text, ordered)))
        _family_tree(axes, members, line, lambda each: labels.index(_text(each.genes.get(name, ""))), 8)
        shown = range(0, len(labels), -(-len(labels) // 10))
        axes.set_yticks(shown, [labels[index] for index in shown])
        return
    _family_tree(axes, members, line, lambda member: member.genes[name], 8)
    if isinstance(gene, Hyperparameter) and gene.scale == "log" and max(values) > 12 * min(values) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif isinstance(values[0], int):
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _family_tree(
    axes: Any, members: dict[str, Member], line: list[Member], value: Callable[[Member], float], size: int
) -> None:
    points = {name: (member.steps, value(member)) for name, member in members.items()}
    edges = [(points[m.parent], points[name]) for name, m in members.items() if m.parent in points]
    axes.add_collection(LineCollection(edges, colors="#cccccc", linewidths=0.7, zorder=1))
    axes.plot(
        *zip(*(points[member.name] for member in line), strict=True), color=_WINNER, linewidth=2, zorder=2
    )
    for kind, (colour, marker) in _STYLES.items():
        if made := [points[name] for name, member in members.items() if member.mutation == kind]:
            axes.scatter(*zip(*made, strict=True), s=size, c=colour, marker=marker, label=kind, zorder=3)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
