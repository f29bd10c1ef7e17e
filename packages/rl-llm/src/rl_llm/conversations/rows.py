"""Rows of files, of hub datasets and of Python objects, each knowing where it came from."""

import csv
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import located, require

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Columns = Mapping[str, str | None] | None
_Found = Iterator[tuple[str, Any]]


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing. pandas writes NaN for that."""
    if isinstance(value, str | list):
        return not (value.strip() if isinstance(value, str) else value)
    return value is None or (isinstance(value, float) and value != value)


@dataclass(frozen=True)
class Row:
    """One record, and its place in words: "train.jsonl, line 3"."""

    data: dict[str, Any]
    origin: str
    ignored: frozenset[str] = frozenset()
    """Columns that only a reward function or an env may read."""
    typed: bool = False
    """Whether it comes from an Arrow table, where an object has the keys of all others, filled with None."""
    folder: Path = Path()
    """Where the files that it names are."""

    def find(self, *names: str) -> str | None:
        """The first of the columns `names` that has a value here."""
        read = (name for name in names if name not in self.ignored)
        return next((name for name in read if not is_empty(self.data.get(name))), None)

    def value(self, *names: str) -> Any:
        """The value of the first of the columns `names` that has one."""
        if name := self.find(*names):
            return self.data[name]
        if empty := [name for name in names if name in self.data]:
            raise ValueError(f"The column {empty[0]!r} is empty.")
        raise ValueError(
            f"Found the columns {list(self.data)}, but need {' or '.join(map(repr, names))}. "
            f"If it has another name, set columns to {json.dumps({names[0]: 'NAME'})}."
        )


def read_rows(source: Source, columns: Columns = None) -> list[Row]:
    """All rows of a file, of `hub:OWNER/NAME[:CONFIG][@SPLIT]`, of a `datasets.Dataset` or of a list.

    `columns` maps the name wanted to the name in the file, or to None to leave that column unread. A column
    whose name has capitals or spaces can also be had in lower case with underscores.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        reader = _hub if name.startswith("hub:") else _READERS.get(Path(name).suffix.lower())
        if reader is None:
            raise ValueError(
                f"Found {name!r}, but need hub:OWNER/NAME or a file ending {', '.join(_READERS)}."
            )
        found, typed = reader(name), reader in (_hub, _parquet)
    else:
        name, found, typed = "the dataset", _given(source), hasattr(source, "features")
    folder = Path(name).parent if os.path.isfile(name) else Path()
    try:
        rows = [_row(data, f"{name}, {place}", columns or {}, typed, folder) for place, data in found]
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if not rows:
        raise ValueError(f"{name} has no rows.")
    return rows


def _row(data: Any, origin: str, columns: Mapping[str, str | None], typed: bool, folder: Path) -> Row:
    if not isinstance(data, Mapping):
        raise ValueError(f"{origin}: Found {data!r:.80}, but need an object with named fields.")
    with located(origin):  # half of an emoji, which JSON can spell and no tokenizer takes
        json.dumps(data, ensure_ascii=False, skipkeys=True, default=lambda _: None).encode()
    data = {_plain(name): value for name, value in data.items()} | dict(data)
    renamed = {wanted: name for wanted, name in columns.items() if name is not None}
    if missing := [name for name in renamed.values() if name not in data]:
        raise ValueError(f"{origin}: Found the columns {list(data)}, but not {missing[0]!r}.")
    data |= {wanted: data[name] for wanted, name in renamed.items()}
    return Row(data, origin, frozenset(columns.keys() - renamed.keys()), typed, folder)


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _parse_json(text: str, path: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise ValueError(f"{path}, {place}: This is not valid JSON: {error.msg}.") from None


def _jsonl(path: str) -> _Found:
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"line {number}", _parse_json(line.rstrip(), path, number)


def _json(path: str) -> _Found:
    text = Path(path).read_text(encoding="utf-8-sig")
    # `datasets` writes one object per line under this ending too.
    return _numbered(_parse_json(text, path, 1)) if text.lstrip().startswith("[") else _jsonl(path)


def _csv(path: str) -> _Found:
    csv.field_size_limit(2**31 - 1)  # the default refuses a prompt of 131,073 characters
    with open(path, encoding="utf-8-sig") as file:  # a line break in a cell is "\n" on every system
        first = next((line for line in file if line.strip()), "")
        delimiter = max(",;\t|", key=first.count)
        file.seek(0)
        records = _records(csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), path)
        if first.strip("\n") == f"sep={delimiter}":  # Excel's hint
            next(records)
        line, header = next(records, (1, []))
        header = [name.strip() for name in header]
        if twice := [name for name, count in Counter(map(_plain, header)).items() if name and count > 1]:
            raise ValueError(f"{path}, line {line}: The column {twice[0]!r} stands twice.")
        for line, cells in records:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ValueError(
                    f"{path}, line {line}: Found {len(cells)} cells under the header {header}. The header "
                    f"must come first, and a cell that holds {delimiter!r} needs double quotes around it."
                )
            yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(reader: Any, path: str) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with the line it starts on."""
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: The double quotes do not pair up: {error}.") from None


def _parquet(path: str) -> _Found:
    with located(path):
        return _numbered(require("pyarrow.parquet", "pyarrow").read_table(path).to_pylist())


def _hub(source: str) -> _Found:
    name, _, split = source.removeprefix("hub:").partition("@")
    name, _, config = name.partition(":")
    return _numbered(require("datasets").load_dataset(name, config or None, split=split or "train"))


def _text(path: str) -> _Found:
    if (text := Path(path).read_text(encoding="utf-8-sig")).strip():
        yield "its text", {"text": text}


def _given(rows: Any) -> _Found:
    if isinstance(rows, Mapping):
        raise ValueError(
            f"Found a dict with the keys {list(rows)}, but need rows: a list, or one split of a dataset."
        )
    if not hasattr(rows, "__len__"):
        raise ValueError(f"Found a {type(rows).__name__}, which may never end. Give a list of its rows.")
    return _numbered(rows.with_format(None) if hasattr(rows, "with_format") else rows)


def _numbered(rows: Iterable[Any]) -> _Found:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


_READERS: dict[str, Callable[[str], _Found]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
    ".txt": _text,
}
