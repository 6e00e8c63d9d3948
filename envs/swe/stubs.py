"""Cutting the bodies out of functions, leaving every other byte of the file as it is."""

import ast
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

_parsing = threading.Lock()  # Before Python 3.11.8, two threads in `ast.parse` can raise SystemError.
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Function:
    """A function or method. `head`, `start` and `end` are byte offsets: of its first line, and around its body."""

    name: str
    line: int
    head: int
    start: int
    end: int


@dataclass(frozen=True)
class Stub:
    """`text` is the file with `marker` in place of each of `bodies`. `excerpt` is the part that a prompt shows."""

    text: str
    marker: str
    bodies: Sequence[str]
    excerpt: str
    line: int

    @property
    def lines(self) -> int:
        """Lines of code to write."""
        return sum(line.strip()[:1] not in ("", "#") for body in self.bodies for line in body.splitlines())


def parse(source: str | bytes) -> ast.Module:
    with _parsing:
        return ast.parse(source)


def functions(source: bytes) -> list[Function]:
    """Those with a body worth writing. A function inside another belongs to that one's body."""
    lines = source.splitlines(keepends=True)
    offsets = [0, *accumulate(map(len, lines))]
    found = []
    for name, node in _definitions(parse(source), ""):
        body = node.body[1:] if ast.get_docstring(node) is not None else node.body
        if not all(map(_is_placeholder, body)):
            head = offsets[_first_line(node) - 1]
            found.append(Function(name, node.lineno, head, *_span(body, lines, offsets)))
    return found


def make_stub(source: bytes, name: str | None) -> Stub:
    """The stub for one function, or for all of the module's."""
    chosen = [function for function in functions(source) if name in (None, function.name)]
    marker = b"raise NotImplementedError"
    if marker in source:  # The policy should be able to find the stubs by this text.
        marker += b"  # TODO"
    text = source
    for function in reversed(chosen):
        text = text[: function.start] + marker + text[function.end :]
    excerpt = source[chosen[0].head : chosen[0].start] + marker if name else text
    bodies = [source[function.start : function.end].decode() for function in chosen]
    return Stub(text.decode(), marker.decode(), bodies, excerpt.decode().rstrip(), chosen[0].line if name else 1)


def _definitions(parent: ast.AST, prefix: str) -> Iterator[tuple[str, _Definition]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _Definition):
            yield prefix + node.name, node
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix)


def _is_placeholder(node: ast.stmt) -> bool:
    if isinstance(node, ast.Raise):
        return "NotImplementedError" in ast.unparse(node)
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _span(body: list[ast.stmt], lines: list[bytes], offsets: list[int]) -> tuple[int, int]:
    """The body with the comments at its start and end, which often give it away."""
    first, last = _first_line(body[0]) - 1, (body[-1].end_lineno or body[-1].lineno) - 1
    indent = lines[first][: body[0].col_offset]
    if indent.isspace():
        first -= _comments(lines[first - 1 :: -1], indent)
        last += _comments(lines[last + 1 :], indent)
    return offsets[first] + len(indent), offsets[last] + len(lines[last].rstrip(b"\r\n"))


def _comments(lines: list[bytes], indent: bytes) -> int:
    """How many of the leading lines it takes to cover the comments among them."""
    count = 0
    for number, line in enumerate(lines, 1):
        if line.startswith(indent + b"#"):
            count = number
        elif line.strip():
            break
    return count
