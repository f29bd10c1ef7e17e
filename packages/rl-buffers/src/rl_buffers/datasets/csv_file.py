"""CSV as programs and spreadsheets save it: the header, the separator and the numbers."""

import csv
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from .steps import DatasetError

_SEPARATORS, _TITLE_LINES, _BLOCK_ROWS = ",;\t|", 100, 1 << 15
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


class CsvFile:
    """The header is the first line with a name that `is_header` knows; that line also shows the separator.

    A decimal comma is read if `decimal` says so, or if semicolons separate the cells.
    """

    def __init__(self, path: Path, is_header: Callable[[str], bool], decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise DatasetError(f"decimal is {decimal!r}, but must be '.' or ','.")
        self.path = path
        lines = list(itertools.islice(self._lines(), _TITLE_LINES))
        splits = [
            (number, separator, [name.strip() for name in next(csv.reader([line], delimiter=separator))])
            for number, line in enumerate((line.lstrip("# ") for line in lines), 1)
            for separator in sorted(_SEPARATORS, key=line.count, reverse=True)
            if line.strip()
        ]
        if not splits:
            raise DatasetError(f"{path} is empty.")
        headers = (split for split in splits if len(split[2]) > 1 and any(map(is_header, split[2])))
        self._header_line, self._separator, self.names = next(headers, splits[0])
        self.first_line = self._header_line + 1
        self._commas = decimal == "," or (decimal is None and self._separator == ";")
        self._marks: dict[str, str] = {",": "decimal=','"} if decimal == "," else {}

    def _lines(self) -> Iterator[str]:
        try:
            with open(self.path, encoding="utf-8-sig", newline="") as file:
                yield from file
        except UnicodeDecodeError as error:
            raise DatasetError(f"{self.path} is not UTF-8 ({error}). Save it as CSV UTF-8.") from None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and cells of each row, less empty rows, comments and repeats of the header."""
        width = max(place for place, name in enumerate(self.names, 1) if name or place == 1)
        lines = itertools.islice(self._lines(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            # A full row is data even so: it may begin with a spreadsheet's #DIV/0!.
            comment = len(cells) < width and any(cells) and cells[0].startswith("#")
            if any(cells) and cells != self.names and not comment:
                line = self._header_line + reader.line_num
                if len(cells) < width or any(cells[width:]):
                    found = f"{len(cells)} cells, but the header has {width}"
                    raise DatasetError(f"{self.path}, line {line} is ragged: it has {found}.")
                yield line, cells[:width]

    def arrays(self, names: Sequence[str], text: Collection[str]) -> dict[str, np.ndarray]:
        """The named columns: those in `text` as strings, and the others as numbers or as vectors of them."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
        rows = self.rows()
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            lines, cells = zip(*block, strict=True)
            table = list(zip(*cells, strict=True))
            for name, found in parts.items():
                column = table[self.names.index(name)]
                found.append(
                    self._text(name, column, lines) if name in text else self.numbers(name, column, lines)
                )
        return {name: np.concatenate(found or [np.empty(0)]) for name, found in parts.items()}

    def _text(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
        if "" in cells:
            raise DatasetError(f"{self.path}, line {lines[cells.index('')]}: {name!r} is empty.")
        return np.array(cells)

    def numbers(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
        if not self._commas:
            try:
                if np.isfinite(values := np.array(cells, float)).all():
                    return values
            except ValueError:
                pass
        rows = [self._cell(cell, f"line {line}: {name!r}") for cell, line in zip(cells, lines, strict=True)]
        for row, line in zip(rows, lines, strict=True):
            if np.shape(row) != np.shape(rows[0]):
                counts = f"{np.size(row)} numbers, but {np.size(rows[0])} on line {lines[0]}"
                raise DatasetError(f"{self.path}, line {line} is ragged: {name!r} has {counts}.")
        return np.array(rows)

    def _cell(self, cell: str, place: str) -> float | list[float]:
        """A number, a truth value, or a list as Python or NumPy prints it."""
        # Accountants write a negative number as (5).
        if listed := cell[:1] == "[" or (cell[:1] == "(" and ", " in cell):
            values = [self.number(word) for word in cell.translate(str.maketrans("[](),", "     ")).split()]
        else:
            values = [self.number(cell)]
            for mark in ".," * self._commas:
                if (
                    mark in cell
                    and self._marks.setdefault(mark, f"{cell!r} ({place})")
                    and len(self._marks) > 1
                ):
                    raise DatasetError(
                        f"{self.path} mixes decimal marks: {' and '.join(self._marks.values())}."
                    )
        if not all(map(math.isfinite, values)):
            advice = " If that is a decimal comma, give decimal=','." * ("," in cell and not self._commas)
            raise DatasetError(f"{self.path}, {place} is {cell!r:.60}, but needs a finite number.{advice}")
        return values if listed else values[0]

    def number(self, word: str) -> float:
        """NaN if it is none."""
        word = word.replace("\N{MINUS SIGN}", "-")
        try:
            return float(word.replace(",", ".") if self._commas else word)
        except ValueError:
            return _WORDS.get(word.lower(), math.nan)
