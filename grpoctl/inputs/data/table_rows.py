"""Rows from CSV and TSV. Cells stay strings, so `007` is not 7; an empty cell is None."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import UsageError
from ..text import MAX_ROW, PROMPT_COLUMNS

_NO_DELIMITER = "\0"


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    def has(self, *names: str) -> bool:
        return any(name.lower() in names for name in self.names)

    @property
    def is_words(self) -> bool:
        return all(re.fullmatch(r"[^\W\d][\w .()-]*", name) for name in self.names if name)


def table_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row with the line on which it starts."""
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = list(io.StringIO(text))
    top, delimiter, names = find_header(lines)
    if repeated := [column for column in names if column and names.count(column) > 1]:
        raise UsageError(f"{name}:{top}: two columns are named {repeated[0]!r}. Rename one.")
    if title := [line.strip(",;|\t \n") for line in lines[: max(top - 1, 0)] if re.match(r"(?!sep=).*\w", line)]:
        warnings.warn(f"{name}: the header is line {top}, so {title[0]!r:.60} is skipped as a title.", stacklevel=1)
    for line, cells in _records(lines, top, delimiter, len(names), name):
        if any(cells[len(names) :]):
            raise UsageError(
                f"{name}:{line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around a cell that contains {delimiter!r}."
            )
        if any(cells) and cells != names:  # Joined files repeat the header.
            yield line, {column: cell or None for column, cell in itertools.zip_longest(names, cells) if column}


def find_header(lines: list[str]) -> Header:
    """The first line of several cells, unless it is a title. A line under one as wide is data, whatever it says."""
    found, above = [], ""
    for number, line in enumerate(lines[:20], 1):
        delimiter = max(",\t;|", key=lambda mark: (_width(line, mark), mark in line))
        if line.startswith(("sep=", "#")) and _width(line, delimiter) < 2:
            continue
        if _width(line, delimiter) > _width(above, delimiter):
            names = _cells(line, delimiter)
            found.append(Header(number, delimiter if names[1:] else _NO_DELIMITER, names))
        above = line
    wide = [header for header in found if _filled(header.names) > 1]
    # In a table of one column, a comma in a later line divides nothing.
    lone = [header for header in found[:2] if len(header.names) == 1 and header.has(*PROMPT_COLUMNS)]
    first = [header for header in wide[:1] if not lone and header.has(*PROMPT_COLUMNS)]
    under_a_title = [header for header in wide if header.has("prompt", "answer") and header.is_words]
    return [*first, *under_a_title, *lone, *wide, *found, Header(0, _NO_DELIMITER, [])][0]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))]


def _width(line: str, delimiter: str) -> int:
    return _filled(_cells(line, delimiter))


def _filled(cells: list[str]) -> int:
    """pandas leaves the name of its index empty."""
    return len(cells) if cells[1:] and all(cells[1:]) else sum(map(bool, cells))


def _records(lines: list[str], top: int, delimiter: str, width: int, name: str) -> list[tuple[int, list[str]]]:
    def whole_rows(some: list[str]) -> bool:
        return all(line.count(delimiter) == width - 1 > 0 for line in some if line.strip())

    # Without `strict`, one unclosed quote swallows the rest of the file.
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True)
    records, start = [], top
    try:
        for cells in reader:
            end = top + reader.line_num
            if end - start > 1 and (delimiter == "\t" or len(cells) < width) and whole_rows(lines[start:end]):
                raise UsageError(
                    f"{name}:{start + 1}: a quote opens here and joins lines {start + 1} to {end}, which each look "
                    'like a row. If it is text, write the cell as """like this", or save the data as JSONL.'
                )
            records.append((start + 1, [cell.rstrip(" \t\xa0") for cell in cells]))
            start = end
    except csv.Error as error:
        if delimiter == "\t" and whole_rows(lines[top:]):  # Many programs write TSV with no quoting at all.
            return [(n, [cell.strip() for cell in line.split("\t")]) for n, line in enumerate(lines[top:], top + 1)]
        raise UsageError(
            f'{name}:{start + 1}: broken row ({error}). A quoted cell must end with its quote, and writes " as "".'
        ) from error
    return records
