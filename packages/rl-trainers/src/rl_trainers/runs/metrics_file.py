"""A run's metrics.csv. Its owner may have saved it again from a spreadsheet, so it is checked when read."""

import csv
import io
import itertools
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RunError, writing
from .folders import numbered, replace

Row = Mapping[str, Any]
_WHOLE = re.compile(r"([0-9]{1,18})(\.00?)?")
"""Not 1.024, 1,024 or 1.02E+03, which are ambiguous or rounded."""


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []
        self._written: tuple[int, int] | None = None

    def has_rows(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return len(file.read(2**16).strip().splitlines()) > 1

    def read(self) -> list[Row]:
        """The rows in the order of their steps. Cells keep their bytes, and columns of the user's stay."""
        if not self.path.exists():
            return []
        text = self.path.read_bytes().decode("utf-8-sig", "surrogateescape")
        reader = csv.reader(io.StringIO(text, newline=""), strict=True)
        try:
            lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise self._refusal(reader.line_num, str(error)) from None
        if not lines:
            return []
        names = self._names(*lines.pop(0))
        if lines and not text.endswith(("\n", "\r")) and len(lines[-1][1]) < len(names):
            lines.pop()  # A kill or a full disk cut it short.
        return sorted((self._row(names, *line) for line in lines), key=lambda row: row["steps"])

    def _names(self, line: int, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        if "\0" in "".join(names):
            raise self._refusal(line, "this is not UTF-8. Save it as CSV in UTF-8")
        if "steps" not in names:
            for separator, plural in {";": "semicolons", "\t": "tabs", "|": "bars"}.items():
                if separator in names[0]:
                    raise self._refusal(line, f"it has {plural}. Save it with commas and decimal points")
            raise self._refusal(line, f"expected column names with `steps`, but found {names[0]!r:.40}")
        if repeated := [name for name, uses in itertools.groupby(sorted(names)) if name and [*uses][1:]]:
            raise self._refusal(line, f"two columns are called {repeated[0]!r:.40}")
        return names

    def _row(self, names: list[str], line: int, cells: list[str]) -> Row:
        pairs = list(itertools.zip_longest(names, cells, fillvalue=""))
        if nameless := [cell for name, cell in pairs if cell.strip() and not name]:
            raise self._refusal(line, f"{nameless[0]!r:.40} is in a column without a name")
        row: dict[str, Any] = {name: cell for name, cell in pairs if name}
        if not (steps := _WHOLE.fullmatch(row["steps"].strip())):
            raise self._refusal(line, f"steps is {row['steps']!r:.40}, but should be plain digits")
        return row | {"steps": int(steps[1])}

    def _refusal(self, line: int, problem: str) -> RunError:
        return RunError(
            f"{self.path}, line {line}: {problem}. Mend the file, or move it away to start a new one."
        )

    def rewind(self, steps: int) -> None:
        """Drops the rows after a checkpoint: the run is about to write them again."""
        self._rewrite([row for row in self.read() if row["steps"] <= steps])

    def keep_copy(self) -> Path:
        copies = (path.with_suffix(".csv") for path in numbered(self.path.parent, "metrics-earlier"))
        free = next(path for path in copies if not path.exists())
        with writing(free):
            return shutil.copyfile(self.path, free)

    def add(self, row: Row) -> None:
        if row.keys() <= set(self._columns) and self._written == self._stamp():
            with writing(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            self._written = self._stamp()
            return
        try:
            rows = self.read()
        except RunError as error:
            # It was saved again while the run trains, which is no reason to stop.
            rows, problem = [], str(error).rpartition(". Mend")[0]
            logging.getLogger(__name__).warning("%s. Its rows so far are in %s.", problem, self.keep_copy())
        self._rewrite([*rows, row])

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys(itertools.chain(["steps"], *rows)))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        replace(self.path, text.getvalue(), durable=True)
        self._written = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        return ((status := self.path.stat()).st_size, status.st_mtime_ns) if self.path.exists() else None
