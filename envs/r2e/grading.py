"""Grading in a fresh container, which gets the policy's source changes and nothing else that it did."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from grpoctl import RunError, Sandbox

from .summary import statuses_in
from .workspace import SECONDS, Changes

CONFIGURATION = frozenset(
    {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"}
    | {"pyproject.toml", "run_tests.sh", "entry_points.txt"}
)
HOOKS = frozenset({"sitecustomize", "usercustomize", "pytest", "_pytest", "pluggy", "r2e_tests"})
LOG = "/tmp/.tests.log"


@dataclass(frozen=True)
class Verdict:
    """`flagged` files would have changed how the tests run. They and the `ignored` ones were left out."""

    solved: bool
    statuses: Mapping[str, str]
    wrong: list[str]
    applied: list[str]
    flagged: list[str]
    ignored: list[str]
    timed_out: bool


def is_test(path: str) -> bool:
    *folders, name = path.split("/")
    in_tests = any(folder.lower() in ("test", "tests") for folder in folders)
    return in_tests or name.startswith("test_") or name.endswith("_test.py")


def grade(
    fresh: Sandbox, changes: Changes, original: Collection[str], expected: Mapping[str, str], timeout: float
) -> Verdict:
    written = {path: content for path, content in changes.written.items() if fresh.read(path) != {path: content}}
    top_level = {path.split("/")[0] for path in original}
    paths = sorted([*written, *changes.deleted])
    flagged = [path for path in paths if _tampers(path, path in original, top_level)]
    # `python -m pytest` puts the repository first on the import path, where a new name could stand in for any module.
    ignored = [
        path
        for path in paths
        if path not in flagged and (is_test(path) or path.endswith(".pyc") or path.split("/")[0] not in top_level)
    ]
    applied = sorted(set(paths) - {*flagged, *ignored})
    deleted = [path for path in applied if path not in written]
    for start in range(0, len(deleted), 200):
        fresh.run(["rm", "-f", "--", *deleted[start : start + 200]], SECONDS)
    fresh.write({path: written[path] for path in applied if path in written})
    statuses, timed_out = _run_tests(fresh, timeout)
    wrong = sorted(name for name in {*statuses, *expected} if statuses.get(name) != expected.get(name))
    return Verdict(not wrong and not timed_out, statuses, wrong, applied, flagged, ignored, timed_out)


def _tampers(path: str, existed: bool, top_level: Collection[str]) -> bool:
    file = PurePosixPath(path)
    if (
        file.name in CONFIGURATION
        or file.suffix == ".pth"
        or file.name.startswith(("sitecustomize.", "usercustomize."))
    ):
        return True
    if existed:
        return is_test(path)
    module = file.parts[0].split(".")[0]
    return file.parts[0] not in top_level and (module in HOOKS or module in sys.stdlib_module_names - {"test"})


def _run_tests(fresh: Sandbox, timeout: float) -> tuple[dict[str, str], bool]:
    linked = fresh.run(["bash", "-c", "rm -rf r2e_tests && ln -s /r2e_tests r2e_tests"], SECONDS)
    if linked.status != 0:
        raise RunError(f"Could not put the grading tests in place: {linked.output}")
    # Through a file, because a long summary would not survive the cap on output.
    done = fresh.run(["bash", "-c", f"bash run_tests.sh >{LOG} 2>&1"], timeout)
    return statuses_in(fresh.read(LOG).get(LOG, b"").decode(errors="replace")), done.timed_out
