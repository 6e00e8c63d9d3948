"""The episode: a prompt, turns in the REPL, a grade."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from grpoctl import Env, Message, Sandbox, Split, Step, Task, UsageError, content_id, open_sandbox

from . import scripts
from .grading import Grade, efficiency, grade
from .hidden import hidden_calls
from .repl import Repl, capped, steady
from .replies import code_blocks
from .stubs import Stub, make_stub
from .tasks.index import Problem

DIFF_LINES, PATCH_CHARACTERS = 2000, 8000
LISTED = 3
EXCERPT_CHARACTERS = 8000
INSTRUCTIONS = (
    "Reply with Python code for a REPL that has read_file(path), list_dir(path), search(pattern, path), "
    "write_file(path, content), run_tests() and FINAL(), which submits. Turns: {turns}."
)


class Swe(Env):
    """Rebuild a function or a module of a Python project so that its tests pass."""

    path_arguments = ("repo",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "rollout.max_turns": 6,
        "rollout.max_new_tokens": 2048,
        "rollout.max_concurrency": 16,
    }
    cpu_defaults: ClassVar[Mapping[str, Any]] = {
        "rollout.num_generations": 2,
        "rollout.max_turns": 3,
        "rollout.max_new_tokens": 128,
        "eval.val_tasks": 4,
        "eval.test_tasks": 8,
    }

    def __init__(
        self,
        repo: str | None = None,
        install: str = "",
        max_lines: int | None = None,
        timeout: float | None = None,
        max_output: int = 4000,
    ) -> None:
        for name, value in {"max_lines": max_lines, "timeout": timeout, "max_output": max_output}.items():
            if value is not None and not (type(value) in (int, float) and 0 < value < 1e9):
                raise UsageError(f"--env-arg {name} must be a positive number, not {value!r}.")
        if install and repo is None:
            raise UsageError("--env-arg install adds to a repository's dependencies. Give --env-arg repo too.")
        if re.match(r"https?://[^/]*@", str(repo)):
            raise UsageError("The run would store the credentials in this URL. Use git's credential helper, or SSH.")
        self._repo = None if repo is None else str(repo)
        self._install = tuple(str(install).split())
        self._max_lines, self._timeout, self._max_output = max_lines, timeout, int(max_output)
        self._sandbox: Sandbox | None = None
        self._turns = 0

    def tasks(self, split: Split) -> Sequence[Task]:
        targets = [problem.target for problem in self._problems()[split]]
        return [
            Task(
                id=target.id,
                data={"path": target.path, "function": target.function},
                difficulty=target.lines,
                source=f"{target.path}:{target.line}",
            )
            for target in sorted(targets, key=lambda target: content_id(target.id))
            if self._max_lines is None or target.lines <= self._max_lines
        ]

    def prompt(self, task: Task) -> list[Message]:
        return self._prompt(*self._find(task))

    def reset(self, task: Task) -> list[Message]:
        self._problem, self._stub = self._find(task)
        project, index, path = self._problem.project, self._problem.index, self._problem.target.path
        self._seconds = self._timeout or index.timeout
        self._start = {**project.files, path: self._stub.text.encode()}
        self._sandbox = open_sandbox(self.context, libraries=project.libraries)
        self._sandbox.write(self._start)
        self._repl = Repl(self._sandbox, project.roots, index.scopes[path], index.ignored)
        return self._prompt(self._problem, self._stub)

    def step(self, reply: Message) -> Step:
        self._turns += 1
        code = "\n".join(code_blocks(reply.text))
        output, finished = self._repl.run(code, self._seconds) if code else ("No Python code to run.", False)
        observation = Message("user", capped(output.rstrip(), self._max_output) or "No output.")
        return self._finish([observation]) if finished else Step([observation])

    def stop(self) -> Step:
        return self._finish([])

    def expert(self) -> str:
        return "FINAL()" if self._turns else scripts.expert_reply(self._problem, self._stub)

    def cheats(self) -> Mapping[str, Sequence[str]]:
        calls = hidden_calls(self._problem, self._problem.target.path, self.context)
        return scripts.cheats(self._problem, self._stub, calls)

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def _problems(self) -> Mapping[Split, Sequence[Problem]]:
        # Imported here, as `python -m` warns about a module that its package has already imported.
        from .bundled import bundled_problems
        from .tasks.repos import repo_problems

        return bundled_problems() if self._repo is None else repo_problems(self._repo, self._install, self.context)

    def _find(self, task: Task) -> tuple[Problem, Stub]:
        for problems in self._problems().values():
            for problem in problems:
                if problem.target.id == task.id:
                    return problem, make_stub(problem.project.files[problem.target.path], problem.target.function)
        raise UsageError(f"The task {task.id} is gone, as its source has changed. Restore it, or start a new run.")

    def _prompt(self, problem: Problem, stub: Stub) -> list[Message]:
        target = problem.target
        what = f"`{target.function}` in" if target.function else "the functions of"
        excerpt = capped(stub.excerpt, EXCERPT_CHARACTERS)
        tests = ", ".join(_first(target.failing))
        return [
            Message("system", INSTRUCTIONS.format(turns=self.context.max_turns)),
            Message("user", f"Implement {what} {target.path}:\n```python\n{excerpt}\n```\nFailing: {tests}"),
        ]

    def _finish(self, messages: list[Message]) -> Step:
        assert self._sandbox
        workspace = self._sandbox.read()
        self._sandbox.close()  # What the policy left running would slow the tests down.
        result = grade(self._problem, self._start, workspace, self.context, self._seconds)
        parts = {
            "progress": result.progress,
            "structure": result.structure,
            "efficiency": efficiency(self._turns, self.context.max_turns),
        }
        # In hundredths, which add up to exactly 1.
        reward = parts["progress"] * (55 + 15 * parts["structure"] + 30 * parts["efficiency"]) / 100
        patch = _patch(self._start, workspace, self._problem.project.accepts)
        info = _info(result) | ({"patch": patch} if patch else {})
        return Step(messages, reward, done=True, parts=parts, success=result.progress == 1, info=info)


def _patch(start: Mapping[str, bytes], end: Mapping[str, bytes], counts: Callable[[str], bool]) -> str:
    """Of the source that is graded. Only a file's start is compared, as a diff can take quadratic time."""
    changed = [path for path in sorted({*start, *end}) if counts(path) and start.get(path) != end.get(path)]
    lines: list[str] = []
    for path in changed[:LISTED]:
        old, new = (files.get(path, b"").decode(errors="replace").split("\n")[:DIFF_LINES] for files in (start, end))
        lines += difflib.unified_diff(old, new, f"a/{path}", f"b/{path}", lineterm="")
    return capped("\n".join(lines), PATCH_CHARACTERS)


def _info(result: Grade) -> dict[str, Any]:
    summary = f"{result.fixed} of {result.wanted} fixed, {result.broken} broken"
    lists = {"failing": result.failures, "hidden": result.hidden, "tampering": result.flags}
    return {"tests": f"{summary}: {result.note}" if result.note else summary} | {
        name: _first(lines) for name, lines in lists.items() if lines
    }


def _first(lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - LISTED} more"] if len(lines) > LISTED else []
    return [steady(line)[:240] for line in lines[:LISTED]] + more
