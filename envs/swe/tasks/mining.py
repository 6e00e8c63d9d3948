"""Finding a project's tasks: stub a function or a module, and see which tests fail."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from grpoctl import Context, Sandbox, UsageError, content_id, open_sandbox

from ..stubs import Stub, functions, make_stub
from ..testing import Pytest, Report
from .index import Index, Target, file_of
from .project import Project, is_source

SUITE_SECONDS = 900
LEAST_TIMEOUT = 20
COPY_CHARACTERS = 80

log = logging.getLogger(__name__)

_FIND = "import sys, importlib.util as u; print(*(name for name in sys.argv[1:] if u.find_spec(name)), end='')"


def mine(project: Project, context: Context) -> Index:
    """Runs the whole suite twice, then for each module and each stub only the test files that reach that module."""
    with open_sandbox(context, libraries=project.libraries) as sandbox:
        sandbox.write(project.files)
        pytest = Pytest(sandbox, project.roots, SUITE_SECONDS)
        first = _first_run(project, pytest)
        began = time.monotonic()
        second = pytest.run(sorted({*map(file_of, _own_tests(first))}), project.sources)
        pytest.timeout = max(LEAST_TIMEOUT, 10 * math.floor(time.monotonic() - began))
        index = _baseline(project, first, second, sandbox, pytest)
        _refuse_installed_copy(project, index, sandbox)
        called = {(path, name) for calls in first.calls.values() for path, name in calls}
        targets: list[Target] = []
        for path in index.scopes:
            log.info(f"Mining {path}")
            targets += _targets(project, index, path, {name for at, name in called if at == path}, sandbox, pytest)
        return replace(index, targets=targets)


def _own_tests(report: Report) -> list[str]:
    """A doctest in a source file is left out, since the policy could rewrite it."""
    return [test for test in report.passed if not is_source(file_of(test))]


def _first_run(project: Project, pytest: Pytest) -> Report:
    report = pytest.run([], project.sources)
    lone = [path for path in ("test.py", "tests.py") if path in project.files]  # pytest does not look for these.
    if report.ended and not report.passed and lone:
        report = pytest.run(lone, project.sources)
    if not _own_tests(report):
        why = next((f"{test}: {reason}" for test, reason in report.failed.items()), report.complaint)
        why = (why or "pytest found none") if report.ended else f"pytest crashed or took over {SUITE_SECONDS} s"
        raise UsageError(
            f"No test of the project passes in the sandbox ({why}).\n"
            "Tests belong in tests/ or test_*.py. Add a missing dependency with --env-arg install=NAME."
        )
    return report


def _baseline(project: Project, first: Report, second: Report, sandbox: Sandbox, pytest: Pytest) -> Index:
    """Also runs each module's test files on their own, as grading will: a test may lean on one in another file."""
    tests = {*_own_tests(first)} & {*second.passed}
    tolerated = {*first.forgeries, *second.forgeries}
    scopes = {}
    for path in project.sources:
        files = sorted(
            file for file in {*map(file_of, tests)} if any(at == path for at, _ in first.calls.get(file, ()))
        )
        if not files:
            continue
        # A test of the file's checksum would fail every solution but the original.
        sandbox.write({path: project.files[path] + b"\n# changed\n"})
        alone = pytest.run(files, [path], [project.module(path)])
        sandbox.write({path: project.files[path]})
        if alone.imported:
            scopes[path] = files
            tests -= {test for test in tests if file_of(test) in files} - {*alone.passed}
            tolerated |= {*alone.forgeries}
    ignored = {*first.passed, *first.failed, *second.failed} - tests
    return Index(
        project.fingerprint, int(pytest.timeout), sorted(tests), sorted(ignored), scopes, sorted(tolerated), []
    )


def _refuse_installed_copy(project: Project, index: Index, sandbox: Sandbox) -> None:
    names = sorted({project.module(path).partition(".")[0] for path in index.scopes})
    if found := sandbox.run([sandbox.python, "-I", "-c", _FIND, *names], SUITE_SECONDS).output:
        raise UsageError(
            f"The sandbox's Python imports {found} without the project, so a policy could copy the solution. "
            "The standard library, pytest and what pytest needs cannot be mined."
        )


def _targets(
    project: Project, index: Index, path: str, called: set[str], sandbox: Sandbox, pytest: Pytest
) -> Iterator[Target]:
    source, module = project.files[path], project.module(path)
    tests = [test for test in index.tests if file_of(test) in index.scopes[path]]
    for name in _candidates(source, called):
        stub = make_stub(source, name)
        if _has_copy(project, path, stub):
            continue
        sandbox.write({path: stub.text.encode()})
        report = pytest.run(index.scopes[path], modules=[module])
        if report.imported and (failing := sorted({*tests} - {*report.passed})):
            label = f"{module}.{name}" if name else module
            task_id = f"{label}-{content_id(path, name, source.decode())[:6]}"
            yield Target(task_id, path, name, stub.line, stub.lines, failing)
    sandbox.write({path: source})


def _candidates(source: bytes, called: set[str]) -> Sequence[str | None]:
    """Each function that a test calls, bar special methods and names defined twice, then the module itself."""
    try:
        source.decode()
        counts = Counter(function.name for function in functions(source))
    except (SyntaxError, ValueError):
        return []
    names = [name for name, count in counts.items() if count == 1 and name in called and not name.endswith("__")]
    return [*names, None] if counts.total() > 1 else names


def _has_copy(project: Project, path: str, stub: Stub) -> bool:
    """Whether the longest body is still to be read somewhere in the workspace."""
    body = "".join(max(stub.bodies, key=len).split()).encode()
    workspace = {**project.files, path: stub.text.encode()}
    return len(body) >= COPY_CHARACTERS and any(body in b"".join(data.split()) for data in workspace.values())
