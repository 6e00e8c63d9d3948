"""The six tools, in exact arithmetic."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Matrix = list[list[Fraction]]
Value = Fraction | Matrix

MAX_SIZE = 6
MAX_ENTRY = 10**12


class ToolError(Exception):
    """The caller's mistake, in words for the caller."""


def transpose(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def cofactor(matrix: Matrix) -> Matrix:
    def minor(i: int, j: int) -> Matrix:
        return [row[:j] + row[j + 1 :] for row in matrix[:i] + matrix[i + 1 :]]

    places = range(_side(matrix))
    return [[determinant(minor(i, j)) * (-1 if (i + j) % 2 else 1) for j in places] for i in places]


def determinant(matrix: Matrix) -> Fraction:
    side, pivots = _side(matrix), _pivots(matrix)
    return math.prod(pivots, start=Fraction(1)) if len(pivots) == side else Fraction(0)


def trace(matrix: Matrix) -> Fraction:
    return Fraction(sum(matrix[i][i] for i in range(_side(matrix))))


def norm(matrix: Matrix) -> Fraction:
    """Cut off after 6 decimals, which changes no rounding to 2."""
    return Fraction(math.isqrt(int(sum(entry**2 for row in matrix for entry in row) * 10**12)), 10**6)


def rank(matrix: Matrix) -> Fraction:
    return Fraction(len(_pivots(matrix)))


TOOLS: dict[str, tuple[Callable[[Matrix], Value], str]] = {
    "matrix_transpose": (transpose, "Transpose."),
    "matrix_cofactor": (cofactor, "Cofactor matrix."),
    "determinant": (determinant, "Determinant."),
    "matrix_trace": (trace, "Trace."),
    "frobenius_norm": (norm, "Frobenius norm."),
    "matrix_rank": (rank, "Rank."),
}
_PARAMETERS = {
    "type": "object",
    "properties": {"matrix": {"type": "array", "items": {"type": "array", "items": {"type": "number"}}}},
    "required": ["matrix"],
}
SCHEMAS = tuple(
    {"type": "function", "function": {"name": name, "description": description, "parameters": _PARAMETERS}}
    for name, (_, description) in TOOLS.items()
)


def run(name: str, arguments: object) -> str:
    if name not in TOOLS:
        raise ToolError(f"there is no tool {name!r:.40}")
    if not isinstance(arguments, dict) or list(arguments) != ["matrix"]:
        raise ToolError('give one argument, "matrix"')
    return shown(TOOLS[name][0](_matrix(arguments["matrix"])))


def shown(value: Value) -> str:
    """As JSON, with halves rounded away from 0 at 2 decimals, and without trailing zeros."""
    if isinstance(value, list):
        return "[" + ", ".join(f"[{', '.join(map(shown, row))}]" for row in value) + "]"
    cents = int(abs(value) * 100 + Fraction(1, 2))
    sign = "-" if value < 0 and cents else ""
    return f"{sign}{cents // 100}.{cents % 100:02}".rstrip("0").rstrip(".")


def value_of(value: Any) -> Value:
    """A number or a matrix from JSON."""
    return _rows(value) if isinstance(value, list) else _number(value)


def _matrix(value: Any) -> Matrix:
    matrix = _rows(value)
    if any(abs(entry) > MAX_ENTRY for row in matrix for entry in row):
        raise ToolError(f"no entry may be larger than {MAX_ENTRY:.0e}")
    return matrix


def _rows(value: Any) -> Matrix:
    if not (isinstance(value, list) and value and all(isinstance(row, list) and row for row in value)):
        raise ToolError("a matrix is a list of rows, like [[1, 2], [3, 4]]")
    if len({len(row) for row in value}) > 1:
        raise ToolError("the rows differ in length")
    if max(len(value), len(value[0])) > MAX_SIZE:
        raise ToolError(f"a matrix has at most {MAX_SIZE} rows and columns")
    return [[_number(entry) for entry in row] for row in value]


def _number(value: Any) -> Fraction:
    if not (type(value) is int or (type(value) is float and math.isfinite(value))):
        raise ToolError("every entry must be a number")
    return Fraction(str(value))  # By way of text, so that 0.1 is a tenth.


def _side(matrix: Matrix) -> int:
    if any(len(row) != len(matrix) for row in matrix):
        raise ToolError("the matrix must be square")
    return len(matrix)


def _pivots(matrix: Matrix) -> list[Fraction]:
    """Gaussian elimination. Each pivot carries the sign of moving its row to the top."""
    rows, pivots = list(matrix), []
    for column in range(len(matrix[0]) if matrix else 0):
        if (place := next((i for i, row in enumerate(rows) if row[column]), None)) is not None:
            top = rows.pop(place)
            pivots.append(-top[column] if place % 2 else top[column])
            rows = [[a - b * row[column] / top[column] for a, b in zip(row, top, strict=True)] for row in rows]
    return pivots
