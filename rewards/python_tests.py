"""A reward that runs a completion's code against its row's tests, in a sandbox."""

import ast
import builtins
import re
import textwrap
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from grpoctl import Context, open_sandbox

from .rule import last_reply

if TYPE_CHECKING:  # mypy knows the plug-ins by their folders in the checkout.
    from envs.swe import replies, stubs, testing
else:
    from ..envs.swe import replies, stubs, testing

WORKERS = 8
FILE = "test_solution.py"

# The file empties itself, so that the solution cannot read the answers in it. There is no `import *`, with which the
# solution could replace a built-in that the tests use, or add tests of its own.
_HEADER = """open(__file__, "w").close()
import solution as _solution
_variables = {{name: getattr(_solution, name) for name in {names!r} if hasattr(_solution, name)}}
"""
_ASSERTS = """import pytest
@pytest.mark.parametrize("number", range(len({chunks!r})))
def test_assert(number):
    exec({chunks!r}[number], _variables)
"""


def python_tests(
    completions: Sequence[str | Sequence[Mapping[str, Any]]],
    tests: Sequence[str | Sequence[str] | None],
    run_context: Context,
    timeout: float = 10.0,
    entry_point: Sequence[str | None] = (),
    code_prompt: Sequence[str | None] = (),
    **_: Any,
) -> list[float | None]:
    """The share of the row's tests that pass: pytest functions, or plain `assert` statements.

    Where a row's `code_prompt` begins the function `entry_point`, as in HumanEval, a reply may be its body alone.
    """

    def score(
        completion: str | Sequence[Mapping[str, Any]], row: str | Sequence[str] | None, name: Any, start: Any
    ) -> float | None:
        if not row:
            return None
        code, checks = _code(last_reply(completion).text), row if isinstance(row, str) else "\n".join(row)
        if isinstance(start, str) and f"def {name}(" in start and (begun := _parsed(start)):
            # The tests get the prompt's own helpers, which a reply could otherwise redefine to pass.
            helpers = [ast.unparse(node) for node in begun.body if getattr(node, "name", None) != name]
            code, checks = code and _completed(start, name, code), "\n".join([*helpers, checks])
        return _score(code, checks, run_context, timeout)

    unset = [None] * len(completions)
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(score, completions, tests, entry_point or unset, code_prompt or unset))


def _code(reply: str) -> str:
    blocks = replies.code_blocks(reply)
    # A block that defines nothing is usually an example of use, or its output.
    blocks = [block for block in blocks if re.search(r"^(async def|def|class|import|from) ", block, re.M)] or blocks
    return "\n".join(blocks)


def _completed(start: str, name: str, code: str) -> str:
    """The prompt's code and then the reply's, which is a whole function or the body of the one begun."""
    if re.search(rf"^(async )?def {re.escape(name)}\(", code, re.M):
        futures = re.findall(r"^from __future__ import .*\n", code, re.M)  # These must come first.
        return "".join([*futures, start, "\n", re.sub(r"^from __future__ import .*\n", "", code, flags=re.M)])
    indented = f"{start}\n{textwrap.indent(code, '    ')}"
    return indented if _parsed(indented) else f"{start}\n    {code}"  # Only its first line lost its indentation.


def _parsed(code: str) -> ast.Module | None:
    try:
        return stubs.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _score(solution: str, tests: str, context: Context, timeout: float) -> float:
    test_file = _test_file(tests)
    code = solution.encode(errors="replace")
    if not code or testing.reaching(code):
        return 0.0
    with open_sandbox(context) as sandbox:
        sandbox.write({"solution.py": code, FILE: test_file.encode()})
        report = testing.Pytest(sandbox, ["."], timeout).run([FILE], watched=["solution.py"])
    tests_use_any = re.search(r"\bANY\b", tests)
    if not report.passed or any(not (tests_use_any and "(_ANY)" in found) for found in report.forgeries):
        return 0.0
    return len(report.passed) / report.collected


def _test_file(tests: str) -> str:
    """A broken row raises: it is not the policy's failure."""
    statements = stubs.parse(tests).body
    names = sorted({*re.findall(r"[^\W\d]\w*", tests)} - {*vars(builtins), "pytest", "pytestmark"})
    if any(map(_is_test, statements)):
        header = _HEADER.format(names=[name for name in names if not name.lower().startswith("test")])
        futures = [ast.unparse(node) for node in statements if getattr(node, "module", None) == "__future__"]
        rest = [ast.unparse(node) for node in statements if getattr(node, "module", None) != "__future__"]
        return "\n".join([*futures, header, "globals().update(_variables)", *rest])
    return _HEADER.format(names=names) + _ASSERTS.format(chunks=_chunks(statements))


def _is_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(map(_is_test, node.body))
    return isinstance(node, ast.FunctionDef) and node.name.startswith("test")


def _chunks(statements: list[ast.stmt]) -> list[str]:
    """One test for each statement that asserts, with the statements that lead up to it. The last takes what follows."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    asserting = [any(isinstance(node, ast.Assert) for node in ast.walk(statement)) for statement in statements]
    if not any(asserting) or isinstance(statements[-1], definitions):
        raise ValueError(
            "The row's tests check nothing. Give test functions or asserts, and call any `check` function."
        )
    ends = [at + 1 for at, node in enumerate(statements) if asserting[at] and not isinstance(node, definitions)]
    cuts = [0, *ends[:-1], len(statements)]
    return ["\n".join(map(ast.unparse, statements[start:end])) for start, end in pairwise(cuts)]
