"""Runs pytest once for each line of JSON that it reads, each time in a fork, and answers with a line.

pytest is imported before the project is on the import path, so no file of the project can stand in for it.
"""

import ast
import contextlib
import gc
import importlib
import importlib.util
import io
import json
import os
import random
import signal
import sys
import unittest  # noqa: F401 (`Patches` guards only what is already imported)
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any, NoReturn

import pytest

from .guards import Patches, Tracer

OPTIONS = ["-qq", "--tb=no", "--color=no", "--capture=no", "--maxfail=0", "--continue-on-collection-errors"]
PLUGIN_OPTIONS = {"pytest_benchmark": "--benchmark-disable", "pytest_cov": "--no-cov", "xdist": "-n0"}


class Recorder:
    """A pytest plug-in. A test passes only if its call reports a pass, it is torn down, and nothing else is said."""

    def __init__(self, tracer: Tracer | None) -> None:
        self.collected = 0
        self.failed: dict[str, str] = {}
        self.calls: dict[str, set[tuple[str, str]]] = {}
        self._stages: dict[str, set[str]] = {}
        self._tracer = tracer

    def passed(self) -> list[str]:
        whole = {"setup", "call", "teardown"}
        return [test for test, stages in self._stages.items() if stages == whole and test not in self.failed]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = len(session.items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.failed[report.nodeid] = _reason(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and not hasattr(report, "wasxfail"):
            self._stages.setdefault(report.nodeid, set()).add(report.when)
        else:
            self.failed.setdefault(report.nodeid, _reason(report))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._tracer:
            self._tracer.calls = self.calls.setdefault(item.nodeid.partition("::")[0], set())
            sys.settrace(self._tracer.on_call)
        try:
            return (yield)
        finally:
            sys.settrace(None)

    pytest_runtest_setup = pytest_runtest_call


def _reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    if not report.failed:
        return "skipped"
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = crash.message.splitlines()[:1] if crash else str(report.longrepr).splitlines()[-1:]
    return "".join(lines).removeprefix("E ").strip()[:160]


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except BaseException:
        return False
    return True


def run_pytest(roots: list[str], arguments: list[str], plugin: object) -> str:
    """Gives what pytest wrote to stderr."""
    roots = [str(Path(root).resolve()) for root in roots]
    sys.path[:0] = roots
    os.environ["PYTHONPATH"] = os.pathsep.join(roots)
    random.seed(0)
    options = [*OPTIONS, "--rootdir=.", "-p", "no:randomly", "-o", f"cache_dir={os.environ['TMPDIR']}/pytest-cache"]
    options += [option for name, option in PLUGIN_OPTIONS.items() if importlib.util.find_spec(name)]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        pytest.main([*options, *arguments], plugins=[plugin])
    return errors.getvalue()


def _run(request: dict[str, Any], patches: Patches) -> dict[str, Any]:
    tracer = Tracer({str(Path(path).resolve()): path for path in request["watched"]})
    recorder = Recorder(tracer if request["watched"] else None)
    errors = run_pytest(request["roots"], request["arguments"], recorder)
    return {
        "collected": recorder.collected,
        "passed": recorder.passed(),
        "failed": recorder.failed,
        "imported": [module for module in request["modules"] if _imports(module)],
        "forgeries": sorted({*tracer.found, *patches.found()}),
        "calls": {file: sorted(calls) for file, calls in recorder.calls.items()},
        "complaint": " ".join(errors.strip().splitlines()[-3:])[-300:],
    }


def _answer(request: dict[str, Any], patches: Patches, pipe: int) -> NoReturn:
    """Leaves by `os._exit`, so that no exit handler has the last word."""
    try:
        pid, write = os.getpid(), os.write
        result = _run(request, patches)
        data = ascii([request["token"], result]).encode() + b"\n"  # Not `json`, which the code could have patched.
        while data and os.getpid() == pid:
            data = data[write(pipe, data) :]
    finally:
        os._exit(0)


def _in_fork(request: dict[str, Any], patches: Patches, private: list[IO[Any]]) -> str:
    ours, theirs = os.pipe()
    if (pid := os.fork()) == 0:
        for file in private:
            file.close()
        _answer(request, patches, theirs)
    os.close(theirs)
    with os.fdopen(ours, "rb") as pipe:
        line = pipe.readline()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    try:
        return json.dumps(ast.literal_eval(line.decode()))
    except (ValueError, SyntaxError, TypeError):
        return "null"


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    patches = Patches()
    gc.freeze()  # Else each fork's first collection copies every page.
    for line in requests:
        request = json.loads(line)
        print(_in_fork(request, patches, [requests, answers]) if request else "ready", file=answers, flush=True)
