"""Rows from CSV and TSV. Cells stay strings, so `007` is not 7; an empty cell is None."""

import csv
import io
import itertools
from collections.abc import Iterator

from ..core.errors import UsageError
from .text import MAX_ROW, PROMPT_COLUMNS

_NO_DELIMITER = "\0"


def table_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row with the line on which it starts."""
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = list(io.StringIO(text))
    top, delimiter, names = find_header(lines)
    if repeated := [column for column in names if column and names.count(column) > 1]:
        raise UsageError(f"{name}:{top}: two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in _records(lines, top, delimiter, len(names), name):
        if any(cells[len(names) :]):
            raise UsageError(
                f"{name}:{line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around a cell that contains {delimiter!r}."
            )
        if any(cells) and cells != names:  # Joined files repeat the header.
            yield line, {column: cell or None for column, cell in itertools.zip_longest(names, cells) if column}


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, delimiter and names. It is the first line of several cells, unless that is a title."""
    found, above = [], ""
    for number, line in enumerate(lines[:20], 1):
        delimiter = max(",\t;|", key=lambda mark: (_width(line, mark), mark in line))
        if _width(line, delimiter) > _width(above, delimiter):  # A row under its like is data, whatever it says.
            names = _cells(line, delimiter)
            found.append((number, delimiter if names[1:] else _NO_DELIMITER, names))
        above = line
    wide = [header for header in found if sum(map(bool, header[2])) > 1]
    lone = [header for header in found[:2] if len(header[2]) == 1 and header[2][0].lower() in PROMPT_COLUMNS]
    first = [header for header in wide[:1] if not lone and {*PROMPT_COLUMNS} & {*map(str.lower, header[2])}]
    named = [header for header in wide if {"prompt", "answer"} & {*map(str.lower, header[2])}]
    return [*first, *named, *lone, *wide, *found, (0, _NO_DELIMITER, [])][0]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))]


def _width(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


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
