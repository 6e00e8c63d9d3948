"""Hidden calls: inputs varied from those of the tests, on which a solution must mostly answer as the original does.

The original's answers come from a sandbox of their own and are compared here. Arguments travel as pickles, which the
host never opens.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from grpoctl import Context, RunError, Sandbox, content_id, open_sandbox

from .cache import made_once
from .programs import NotStarted, Program
from .tasks.index import Problem
from .tasks.project import Project

FORMAT = 2
"""Raise it when the calls are made or stored in another way."""

LEAST_CALLS, MOST_WRONG = 4, 0.75
"""A table of answers is wrong on nearly all of a group. An honest solution may be on the inputs that make no sense."""

MAKING_SECONDS = 600
"""Ample, as what is made is cached: a busy machine must not leave a function without hidden calls for good."""

CALLING = ("values", "calling")


@dataclass(frozen=True)
class Call:
    """A hidden call's `origin` is the seen one that it was varied from. A seen one's `test` spells out its answer."""

    arguments: str
    answer: str
    origin: int | None = None
    test: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Calls:
    """Those of one function, which `tests` need.

    `table` maps the arguments in the tests to a statement that answers them, for the cheat.
    """

    name: str
    tests: Sequence[str]
    seen: Sequence[Call]
    hidden: Sequence[Call]
    table: Mapping[str, str]


def hidden_calls(problem: Problem, path: str, context: Context) -> list[Calls]:
    """For each function of a module. They are made when first needed, then read from the cache."""
    project, index = problem.project, problem.index
    name = content_id(FORMAT, index.fingerprint, index.tests, [*map(str, project.libraries)], path)
    file = context.cache / "swe" / "calls" / f"{name}.json"
    made_once(file, lambda: json.dumps([*map(asdict, _make(problem, path, context))]))
    return [
        Calls(**fields | {kind: [Call(**call) for call in fields[kind]] for kind in ("seen", "hidden")})
        for fields in json.loads(file.read_bytes())
    ]


def unearned_tests(
    problem: Problem, changed: Collection[str], passed: set[str], sandbox: Sandbox, context: Context, timeout: float
) -> dict[str, str]:
    """The newly passing tests that need a function in `sandbox` that fails its hidden calls, each with the reason."""
    project, fixed = problem.project, passed & {*problem.target.failing}
    unearned: dict[str, str] = {}
    for path in sorted({problem.target.path, *changed} & {*problem.index.scopes}) if fixed else ():
        functions = [calls for calls in hidden_calls(problem, path, context) if calls.hidden and fixed & {*calls.tests}]
        given = _answers(project, path, functions, sandbox, timeout)
        faults = [_fault(calls, answers, passed) for calls, answers in zip(functions, given, strict=True)]
        if any(faults):
            # The original may fail them too by now, as one that reads the date would.
            with open_sandbox(context, libraries=project.libraries) as fresh:
                fresh.write(project.files)
                again = _answers(project, path, functions, fresh, problem.index.timeout)
            for calls, fault, answers in zip(functions, faults, again, strict=True):
                if fault and not _fault(calls, answers, passed):
                    unearned |= dict.fromkeys(fixed & {*calls.tests}, fault)
    return unearned


def _fault(calls: Calls, answers: Sequence[object] | None, passed: Collection[str]) -> str | None:
    """A hidden call counts only if the solution gets its origin right: else the tests may leave that answer open.

    Calls that share a common answer form a group that is counted apart, so that always giving that answer fails.
    """
    if answers is None:
        return f"{calls.name} crashed or hung on hidden inputs"
    right = [answer == expected for answer, expected in zip(answers, _expected(calls), strict=True)]
    origins = {at for at, call in enumerate(calls.seen) if right[at] or call.test in passed}
    results = zip(calls.hidden, right[len(calls.seen) :], strict=True)
    counted = [(call.group, is_right) for call, is_right in results if call.origin in origins]
    sizes, wrong = Counter(group for group, _ in counted), Counter(group for group, is_right in counted if not is_right)
    if any(size >= LEAST_CALLS and wrong[group] > size * MOST_WRONG for group, size in sizes.items()):
        return f"{calls.name} is wrong on {wrong.total()} of {sizes.total()} hidden inputs"
    return None


def _expected(calls: Calls) -> list[str]:
    return [call.answer for call in (*calls.seen, *calls.hidden)]


def _answers(
    project: Project, path: str, functions: Sequence[Calls], sandbox: Sandbox, timeout: float
) -> list[list[object] | None]:
    """For each function, what its seen and hidden calls give. The request holds no answer."""
    asked = [[f.name, [call.arguments for call in f.seen], [call.arguments for call in f.hidden]] for f in functions]
    try:
        got = asked and _ask(project, sandbox, CALLING, {"module": project.module(path), "functions": asked}, timeout)
    except NotStarted:  # The tests have just run here, so the code under test has broken its sandbox.
        got = None
    rows: list[Any] = got if isinstance(got, list) and len(got) == len(functions) else [None] * len(functions)
    pairs = zip(rows, functions, strict=True)
    return [row if isinstance(row, list) and len(row) == len(_expected(calls)) else None for row, calls in pairs]


def _make(problem: Problem, path: str, context: Context) -> list[Calls]:
    project, made = problem.project, []
    request = {"path": path, "module": project.module(path), "roots": project.roots}
    with open_sandbox(context, libraries=project.libraries) as sandbox:
        sandbox.write(project.files)
        watch = request | {"files": problem.index.scopes[path]}
        watched = _ask(project, sandbox, (*CALLING, "guards", "runner", "watching"), watch, MAKING_SECONDS)
        if watched is None:
            raise RunError(f"The tests of {path} crashed or hung on the original, so it has no hidden calls.")
        literals = {*watched["literals"]}
        # Mining also knows the tests that need a function without calling it, as through a shared fixture.
        needing = {target.function: target.failing for target in problem.index.targets if target.path == path}
        for name, (tests, calls) in watched["functions"].items():
            invent = request | {"name": name, "calls": calls}
            if found := calls and _ask(project, sandbox, (*CALLING, "varying", "inventing"), invent, MAKING_SECONDS):
                seen = [
                    Call(call["arguments"], call["answer"], test=call["test"] if call["answer"] in literals else None)
                    for call in found["seen"]
                ]
                hidden = [Call(**call) for call in found["hidden"]]
                made.append(Calls(name, sorted({*tests, *needing.get(name, ())}), seen, hidden, found["table"]))
        again = _answers(project, path, made, sandbox, MAKING_SECONDS)
    # A function that answers otherwise the second time gives nothing to compare with.
    pairs = zip(made, again, strict=True)
    return [calls if answers == _expected(calls) else replace(calls, hidden=[]) for calls, answers in pairs]


def _ask(project: Project, sandbox: Sandbox, modules: tuple[str, ...], request: object, timeout: float) -> Any:
    program = Program(sandbox, modules, project.roots)
    try:
        return program.ask(request, timeout)
    finally:
        program.kill()
