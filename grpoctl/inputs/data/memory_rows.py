"""Rows that a Python caller holds in memory, as the JSONL file from which a run then reads them."""

import contextlib
import datetime
import decimal
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.images import BadImage, Image, is_pil
from .image_rows import COLUMNS
from .rows import names_a_file, undecoded


def as_jsonl(data: Any) -> bytes:
    lines = [_line(row, number) for number, row in enumerate(_rows(data), 1)]
    if not lines:
        raise UsageError("The data has no rows.")
    return "".join(lines).encode()


def _rows(data: Any) -> Iterator[Any]:
    if _is(data, "datasets", "IterableDataset"):
        raise UsageError("A streamed data set may never end. Give some of its rows: list(data.take(10_000))")
    if _is(data, "datasets", "DatasetDict"):
        label = len(data) > 1
        yield from ({**row, "split": str(split)} if label else row for split in data for row in _rows(data[split]))
    elif _is(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":
            yield from data
        else:
            yield from undecoded(data.select_columns(data.format["columns"] or data.column_names).with_format(None))
    elif _is(data, "pandas", "DataFrame"):
        if data.columns.has_duplicates:
            raise UsageError(f"Two columns are named {data.columns[data.columns.duplicated()][0]!r}. Rename one.")
        frame = data.reset_index() if any(name and name not in data for name in data.index.names) else data
        yield from frame.astype(object).where(frame.notna(), None).to_dict("records")
    elif _is(data, "polars", "DataFrame"):
        yield from data.to_dicts()
    elif _is(data, "pyarrow", "Table"):
        yield from data.to_pylist()
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | set | bytes):
        yield from data
    else:
        raise UsageError(f"Data is a path, a list of rows, a Dataset or a DataFrame, not a {type(data).__name__}.")


def _is(value: Any, library: str, name: str) -> bool:
    """Without importing the library: if nothing has, the value is not one of its."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _line(row: Any, number: int) -> str:
    if names_a_file(row):
        raise UsageError(f"This list holds rows, and row {number} names a file. Give only rows, or only files.")
    if not isinstance(row, Mapping | str):
        raise UsageError(f'Row {number} must be a string or a dict such as {{"prompt": "..."}}, not {row!r:.60}.')
    try:
        return json.dumps({"prompt": row} if isinstance(row, str) else _anchored(row), default=_plain) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Row {number} cannot be stored with the run: {error}.") from error


def _anchored(row: Mapping[Any, Any]) -> dict[Any, Any]:
    """A row whose images are found from the home, where its file will lie."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(anchored, value))
        if isinstance(value, Image):
            return value.store().name
        with contextlib.suppress(OSError, TypeError):  # No path, or too long for one.
            if (path := Path(value)).is_file():
                return path.absolute()
        return value

    return {key: anchored(value) if str(key).lower() in COLUMNS else value for key, value in row.items()}


def _plain(value: Any) -> Any:
    if is_pil(value):
        return Image.of(value).store().name
    if isinstance(value, bytes):
        with contextlib.suppress(BadImage):
            return Image.of(value).store().name
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which is not JSON")
