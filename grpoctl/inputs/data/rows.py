"""Reading a user's data, from a file or the Hub, as rows that know where they came from."""

import contextlib
import functools
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.images import BadImage, checked
from ...core.layers import MAX_DEPTH
from ..text import PROMPT_COLUMNS, check_size, decode
from .json_rows import json_rows, too_deep
from .table_rows import find_header, table_rows

_TEXT_READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".json": json_rows, ".csv": table_rows, ".tsv": table_rows}
_UNREAD = (".yaml", ".yml", ".toml", ".xml", ".html", ".xls", ".arrow", ".pkl")
_SUFFIXES = (*_TEXT_READERS, *_UNREAD, ".parquet", ".txt", ".gz", ".xlsx")
_HUB = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


@dataclass(frozen=True)
class Row:
    """`data` is JSON, and is shared between callers: do not change it. `source` is like `my.jsonl:12`."""

    data: dict[str, Any]
    source: str


def names_a_file(item: Any) -> bool:
    """Whether a list's item is a path, with any weight, and not a prompt such as `Summarise notes.txt`."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    paths = [path for path in (item, item.rpartition("@")[0]) if path.lower().endswith(_SUFFIXES)]
    return any(len(path.split()) == 1 or os.path.exists(path) for path in paths)  # noqa: PTH110


def names_data(item: Any) -> bool:
    """Whether it names a file, a folder or a data set on the Hub."""
    return names_a_file(item) or (isinstance(item, str) and bool(_HUB.fullmatch(item) or os.path.isdir(item)))  # noqa: PTH112


def read_rows(source: str) -> list[Row]:
    """The rows of a JSONL, JSON, CSV, TSV, Parquet or text file, a data set's folder, or `OWNER/NAME[:CONFIG][@SPLIT]`.

    A bare string or a line of text is the row `{"prompt": ...}`. A data set with several splits gains a `split`
    column. A file is parsed once for as long as it stays unchanged.
    """
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            rows = _data_set(str(path.resolve()), None, None)
        elif not (path.exists() or source.lower().endswith(_SUFFIXES)) and (hub := _HUB.fullmatch(source)):
            rows = _data_set(hub["id"], hub["config"], hub["split"])
        else:
            status = path.stat()
            rows = _file(source, path.absolute(), (status.st_mtime_ns, status.st_size))
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}.") from error
    if not rows:
        raise UsageError(f"{source} has no rows.")
    return list(rows)


@functools.lru_cache(maxsize=8)
def _file(name: str, path: Path, version: tuple[int, int]) -> list[Row]:
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        raw, path = gzip.decompress(raw), path.with_name(path.name.removesuffix(".gz"))
    if raw.startswith(b"PK\x03\x04"):
        raise UsageError(f"{name} is a workbook or an archive. Save the sheet as CSV, or unpack it.")
    if raw.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if path.suffix.lower() == ".parquet" or (raw.startswith(b"PAR1") and raw.endswith(b"PAR1")):
        return _rows(enumerate(_parquet(raw, name), 1), name)
    if path.suffix.lower() in _UNREAD:
        raise UsageError(f"{name}: {path.suffix} files are not read. Save the rows as JSONL, CSV or Parquet.")
    return _rows(_TEXT_READERS.get(path.suffix.lower(), _any_text)(decode(raw, name), name), name)


def _any_text(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """JSON, a table such as Excel's "Unicode text", or else a prompt on each line."""
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_rows(text, name)
    header = find_header(text.split("\n", 20)[:20])
    known = sum(column.lower() in (*PROMPT_COLUMNS, "answer") for column in header.names)
    tabs, on_top = header.delimiter == "\t", header.line == 1 and all(map(str.isidentifier, filter(None, header.names)))
    table = known > 1 or (known and tabs) or (on_top and (known or tabs))
    return table_rows(text, name) if table else _lines(text, name)


def _lines(text: str, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        check_size(len(line), f"{name}:{number}")
        if line.strip():
            yield number, line.strip()


def _parquet(raw: bytes, name: str) -> list[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        return list(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)).read().to_pylist())
    except pyarrow.ArrowException as error:
        raise UsageError(f"{name} is not a whole Parquet file: {error}") from error


@functools.lru_cache(maxsize=4)
def _data_set(name: str, config: str | None, split: str | None) -> list[Row]:
    import datasets

    try:
        saved = any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json"))
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config, split=split)
    except Exception as error:  # The library has no common base for network, naming and format errors.
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"{name} is no file, and did not load as a data set: {reason}") from error
    parts = loaded if isinstance(loaded, dict) else {split or "train": loaded}
    rows: list[Row] = []
    for part, table in parts.items():
        label = {"split": str(part)} if len(parts) > 1 else {}
        rows += _rows(enumerate((row | label for row in undecoded(table)), 1), f"{name}@{part}")
    return rows


def undecoded(table: Any) -> Iterable[dict[str, Any]]:
    """A data set's rows, with each image as the bytes or the path that it was saved as."""
    rows: Iterable[dict[str, Any]] = (
        table.to_list() if "bytes: binary, path: string" in str(table.data.schema) else table
    )
    return rows


def _rows(values: Iterable[tuple[int, Any]], name: str) -> list[Row]:
    return [_row(value, f"{name}:{line}") for line, value in values]


def _row(value: Any, source: str) -> Row:
    data = _as_json({"prompt": value} if isinstance(value, str) else value, source, 1)
    if not isinstance(data, dict):
        raise UsageError(f'{source}: a row must be an object such as {{"prompt": "..."}}, not {value!r:.60}.')
    return Row({key.strip(): item for key, item in data.items()}, source)


def _as_json(value: Any, source: str, depth: int) -> Any:
    """NaN, which is how pandas writes a missing value, becomes None. Dates and decimals become text."""
    if isinstance(value, bytes):
        with contextlib.suppress(BadImage):
            return checked(value)
    if isinstance(value, dict | list | tuple):
        if depth > MAX_DEPTH:
            raise too_deep(source)
        if isinstance(value, dict):
            return {str(key): _as_json(item, source, depth + 1) for key, item in value.items()}
        return [_as_json(item, source, depth + 1) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UsageError(
            f"{source}: a string holds half of a surrogate pair, as when an emoji is cut in two. Remove it."
        )
    return value if value is None or isinstance(value, str | int) else str(value)
