"""An image laid out as R2E-Gym's are, around a small repository with a real bug, and its row."""

import io
import json
import os
import subprocess
import sys
import tarfile
import uuid

import pytest
from grpoctl.envs.r2e import R2e
from sandbox_fixtures import import_image, working_settings

from grpoctl import Context, content_id
from grpoctl.core.settings import DataSettings
from grpoctl.sandbox import toolkit
from grpoctl.sandbox.choose import remove_leftovers

BUGGY = """def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def mean(values):
    return sum(values) / len(values)
"""
FIX = "    return mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1])"
FIXED = BUGGY.replace("    return ordered[len(ordered) // 2]", FIX)
REPOSITORY = {
    "averages/__init__.py": "from .core import mean, median\n",
    "averages/core.py": BUGGY,
    "tests/test_mean.py": "from averages import mean\n\n\ndef test_mean():\n    assert mean([1, 3]) == 2\n",
    "setup.cfg": "[metadata]\nname = averages\n",
}
HIDDEN = """import pytest
from averages import median


class TestMedian:
    def test_odd(self):
        assert median([3, 1, 2]) == 2

    @pytest.mark.parametrize("values", [[1, 2], [2, 1]], ids=["up", "down"])
    def test_even(self, values):
        assert median(values) == 1.5


def test_empty():
    assert median([]) is None
"""
EXPECTED = {
    "TestMedian.test_odd": "PASSED",
    "TestMedian.test_even[up]": "PASSED",
    "\x1b[1mTestMedian.test_even[down]\x1b[0m": "PASSED",
    "test_empty - ZeroDivisionError": "FAILED",
}
LINES = [("context", "    ordered = sorted(values)"), ("deleted", "    return ordered[len(ordered) // 2]")]
HUNK = {
    "descriptor": {"old_range": {"start": 2, "length": 3}, "new_range": {"start": 2, "length": 3}, "section": ""},
    "line_group": {
        "all_lines": [{"type": kind, "content": text} for kind, text in [*LINES, ("added", FIX), ("context", "")]]
    },
}


def git(folder, *arguments):
    date = "2020-01-01T00:00:00Z"
    variables = {"PATH": os.environ["PATH"], "GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
    command = ["git", "-c", "user.name=test", "-c", "user.email=", *arguments]
    return subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="session")
def row(tmp_path_factory, sandbox_cache):
    working_settings("podman")
    testbed = tmp_path_factory.mktemp("testbed")
    for name, text in REPOSITORY.items():
        (testbed / name).parent.mkdir(exist_ok=True)
        (testbed / name).write_text(text)
    git(testbed, "init", "--template=")
    git(testbed, "add", ".")
    git(testbed, "commit", "-m", "Add averages")
    (testbed / "averages/core.py").write_text(FIXED)
    git(testbed, "commit", "-am", "Fix the median")
    fix = git(testbed, "rev-parse", "HEAD")
    git(testbed, "checkout", "HEAD~")

    def add(tar):
        tar.add(testbed, "testbed", filter=lambda member: member.replace(uid=0, gid=0, deep=False))
        tar.add(
            toolkit.pytest_folder(sandbox_cache), f"testbed/.venv/lib/python3.{sys.version_info.minor}/site-packages"
        )
        link = tarfile.TarInfo("testbed/.venv/bin/python")
        link.type, link.linkname = tarfile.SYMTYPE, "/usr/local/bin/python3"
        tar.addfile(link)
        for name, text in {
            "testbed/.venv/pyvenv.cfg": "home = /usr/local/bin\n",
            "testbed/run_tests.sh": ".venv/bin/python -W ignore -m pytest -rA r2e_tests\n",
            "r2e_tests/test_1.py": HIDDEN,
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))

    changes = ["WORKDIR /testbed", "ENV PATH=/testbed/.venv/bin:/usr/local/bin:/bin"]
    diff = {"header": {"file": {"path": "averages/core.py"}}, "old_file_content": BUGGY, "new_file_content": FIXED}
    return {
        "repo_name": "averages",
        "docker_image": import_image(f"r2e-{content_id(fix, HIDDEN, pytest.__version__)}", add, changes),
        "commit_hash": fix,
        "problem_statement": "Notes that are not shown.\n[ISSUE]\nmedian([1, 2]) gives 2, not 1.5.\n[/ISSUE]",
        "expected_output_json": json.dumps(EXPECTED),
        "prompt": f"The true patch: {FIX}",
        "parsed_commit_content": json.dumps({"file_diffs": [diff | {"hunks": [HUNK]}]}),
    }


@pytest.fixture
def started(row, tmp_path, sandbox_cache):
    """`started(**env_args)` is an environment that has been reset, as the engine would make it."""
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    data = DataSettings(path=str(tmp_path / "rows.jsonl"))
    context = Context(uuid.uuid4().hex, sandbox_cache, max_turns=20, data=data, sandbox=working_settings("podman"))
    envs = []

    def started(**arguments):
        envs.append(env := R2e(**arguments))
        env.context = context
        env.reset(env.tasks("train")[0])
        return env

    yield started
    for env in envs:
        env.close()
    remove_leftovers(context)
