"""Rows from CSV and TSV. Cells stay strings, so `007` is not 7; an empty cell is None."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..core.errors import UsageError
from .text import MAX_ROW, PROMPT_COLUMNS

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"
_HEADER_WITHIN = 20

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def table_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row with the line on which it starts."""
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    if not (header := _find_header(text)):
        return
    for column in filter(None, header.names):
        if header.names.count(column) > 1:
            raise UsageError(f"{name}:{header.line}: two columns are named {column!r}. Rename one.")
    for line, cells in _body(text, name, header):
        if any(cells[len(header.names) :]):
            raise UsageError(
                f"{name}:{line}: {len(cells)} cells under a header of {len(header.names)}. "
                f"Put double quotes around a cell that contains {header.delimiter!r}."
            )
        if any(cells) and cells != header.names:  # Joined files repeat the header.
            yield line, {column: cell or None for column, cell in itertools.zip_longest(header.names, cells) if column}


def _find_header(text: str) -> _Header | None:
    """The first line that names a prompt column, else the first of the widest lines. Lines above it are a title."""
    lines = itertools.islice(((n, line) for n, line in enumerate(io.StringIO(text), 1) if line.strip()), _HEADER_WITHIN)
    readings = [_reading(number, line[:100_000], delimiter) for number, line in lines for delimiter in _DELIMITERS]
    named = [header for header in readings if any(name.lower() in PROMPT_COLUMNS for name in header.names)]
    if named:
        return min(named, key=lambda header: (header.line, -len(header.names)))
    shaped = [
        header for header in readings if all(name.replace(" ", "_").isidentifier() for name in header.names if name)
    ]
    return min(shaped or readings, key=lambda header: (sum(map(bool, header.names)) < 2, header.line), default=None)


def _reading(number: int, line: str, delimiter: str) -> _Header:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return _Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names)


def _body(text: str, name: str, header: _Header) -> list[Record]:
    try:
        return list(_records(text, name, header, quoted=True))
    except UsageError:
        # Many programs write TSV with no quoting at all, so that a quote is just a character.
        with contextlib.suppress(UsageError):
            plain = list(_records(text, name, header, quoted=False)) if header.delimiter == "\t" else []
            if plain and all(len(cells) == len(header.names) for _, cells in plain if any(cells)):
                return plain
        raise


def _records(text: str, name: str, header: _Header, quoted: bool) -> Iterator[Record]:
    reader = csv.reader(
        itertools.islice(io.StringIO(text), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,  # Otherwise one unclosed quote swallows the rest of the file.
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, [cell.rstrip(" \t\xa0") for cell in cells]
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{name}:{line}: broken row ({error}). A quoted cell must end with its quote, and writes " as "".'
        ) from error
