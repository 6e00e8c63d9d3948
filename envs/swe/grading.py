"""Scoring a workspace: its source changes go into a fresh copy of the project, and the original tests run there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpoctl import Context, open_sandbox

from .hidden import unearned_tests
from .tasks.index import Problem, file_of
from .tasks.project import Project, is_configuration, is_test
from .testing import Pytest, Report, reaching

MAX_SOURCE_BYTES = 4 << 20


@dataclass(frozen=True)
class Grade:
    """`fixed` of the `wanted` tests pass now; `broken` ones passed at the start and no longer do.

    `hidden` says which functions failed their hidden calls. The tests that reach those do not count as fixed.
    """

    wanted: int
    fixed: int = 0
    broken: int = 0
    structure: float = 0.0
    failures: Sequence[str] = ()
    hidden: Sequence[str] = ()
    flags: Sequence[str] = ()
    note: str = ""

    @property
    def progress(self) -> float:
        return max(0.0, (self.fixed - self.broken) / self.wanted)


def efficiency(turns: int, max_turns: int) -> float:
    if turns <= max(1, max_turns / 2):
        return 1.0
    return 0.75 if turns <= max_turns * 3 / 4 else 0.5


def grade(
    problem: Problem, start: Mapping[str, bytes], workspace: Mapping[str, bytes], context: Context, timeout: float
) -> Grade:
    project, wanted = problem.project, {*problem.target.failing}
    touched = sorted(path for path in {*start, *workspace} if start.get(path) != workspace.get(path))
    flags = _tampering(project, touched)
    changed = [path for path in touched if project.accepts(path)]
    written = {path: workspace[path] for path in changed if path in workspace}
    if not changed:
        return Grade(len(wanted), flags=flags, note="no source was changed")
    if sum(map(len, written.values())) > MAX_SOURCE_BYTES:
        return Grade(len(wanted), flags=flags, note="too much source was written")

    files = _test_files(problem, changed)
    with open_sandbox(context, libraries=project.libraries) as sandbox:
        sandbox.write({path: data for path, data in start.items() if path not in changed} | written)
        report = Pytest(sandbox, project.roots, timeout).run(files, written, [*map(project.module, written)])
        if forgeries := _forgeries(problem, written, report):
            return Grade(len(wanted), flags=[*flags, *forgeries], note="the results are void")
        if not report.ended:
            return Grade(len(wanted), flags=flags, note=f"the tests crashed or took over {timeout:g} s")
        unearned = unearned_tests(problem, changed, {*report.passed}, sandbox, context, timeout)

    passed = {*report.passed} - {*unearned}
    failed = [test for test in problem.index.tests if file_of(test) in files and test not in passed]
    return Grade(
        wanted=len(wanted),
        fixed=len(wanted & passed),
        broken=len({*failed} - wanted),
        structure=len(report.imported) / len(changed),
        failures=[f"{test} - {unearned.get(test) or _reason(test, report)}" for test in failed],
        hidden=sorted({*unearned.values()}),
        flags=flags,
    )


def _test_files(problem: Problem, changed: Sequence[str]) -> Sequence[str]:
    if changed == [problem.target.path]:
        return problem.index.scopes[problem.target.path]
    return sorted({*map(file_of, problem.index.tests)})


def _tampering(project: Project, touched: Sequence[str]) -> list[str]:
    """A test file of the policy's own is no tampering. Like all of these, it is left out of grading."""
    return [
        f"{'changed' if path in project.files else 'added'} {path}"
        for path in touched
        if is_configuration(path) or (is_test(path) and path in project.files)
    ]


def _forgeries(problem: Problem, written: Mapping[str, bytes], report: Report) -> list[str]:
    found = {*report.forgeries} - {*problem.index.tolerated}
    for path, source in written.items():
        found.update(reaching(source, problem.project.files.get(path, b"")))
    return sorted(found)


def _reason(test: str, report: Report) -> str:
    return report.failed.get(test) or report.failed.get(file_of(test)) or "did not run"
