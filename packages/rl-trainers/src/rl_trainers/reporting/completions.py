"""What a language model wrote during training, with its rewards: for the run folder and for the loggers."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core.callback import Callback
from ..runs import migrations

if TYPE_CHECKING:
    from ..core.trainer import Trainer

FILE = "completions.jsonl"
Table = list[dict[str, Any]]
_FORMULA = re.compile(r"(?!-?[\d.]+\Z)(?=\s*[=+\-@])")


def completions_of(trainer: "Trainer") -> Table:
    """Those of the last batch, if the algorithm samples any."""
    return getattr(trainer.algorithm, "completions", [])


def as_cells(table: Table) -> tuple[list[str], list[list[Any]]]:
    """Columns and rows. A service's table can be saved as CSV, so text that would be a formula gets a `'`."""

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return f"'{text}" if _FORMULA.match(text) else text

    columns = list(dict.fromkeys(name for row in table for name in row))
    return columns, [[cell(row.get(name)) for name in columns] for row in table]


class Completions(Callback):
    """Appends a line of JSON for each episode, as each row of metrics.csv is written."""

    def on_start(self, trainer: "Trainer") -> None:
        """Drops what was written after the checkpoint, half a line too: the run will write it again."""
        if (path := trainer.path / FILE).exists():
            with path.open("r+b") as file:
                end = 0
                for line in file:
                    steps = re.search(rb'"steps": (\d+)', line)
                    if not line.endswith(b"\n") or (steps and int(steps[1]) > trainer.steps):
                        break
                    end += len(line)
                file.truncate(end)

    def on_log(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        with (trainer.path / FILE).open("a", encoding="utf-8", errors="replace") as file:
            for each in completions_of(trainer):
                entry = migrations.stamped({"steps": trainer.steps} | each)
                file.write(json.dumps(entry, ensure_ascii=False, default=str) + "\n")
