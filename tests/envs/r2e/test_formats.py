"""Rows, pytest summaries, calls and commits."""

import json
import subprocess

import pytest
from grpoctl.envs.r2e import R2e
from grpoctl.envs.r2e.calls import Call, first_call
from grpoctl.envs.r2e.rows import Problem
from grpoctl.envs.r2e.scripts import true_patch
from grpoctl.envs.r2e.summary import statuses_in
from hypothesis import given
from hypothesis import strategies as st

from grpoctl import Context, Message, UsageError
from grpoctl.core.settings import DataSettings

SPLITS = ("train", "val", "test")


def numbered(number, **changes):
    return {
        "repo_name": "repo",
        "docker_image": f"image:{number}",
        "commit_hash": f"commit{number}",
        "problem_statement": f"SECRET [ISSUE]\nBug {number}.\n[/ISSUE] SECRET",
        "expected_output_json": '{"test_SECRET": "PASSED"}',
        "prompt": "SECRET",
        "parsed_commit_content": "SECRET",
    } | changes


@pytest.fixture
def env_of(tmp_path):
    def save(rows):
        path = tmp_path / f"rows{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return str(path)

    def env_of(rows, training=True, eval_rows=None, **data):
        env = R2e()
        data = DataSettings(path=save(rows), eval_path=eval_rows and save(eval_rows), **data)
        env.context = Context("run", tmp_path, max_turns=7, training=training, data=data)
        return env

    return env_of


def images(env):
    return [{task.data["docker_image"] for task in env.tasks(split)} for split in SPLITS]


def test_only_the_issue_reaches_the_policy_or_the_registry(env_of):
    env = env_of([numbered(1), numbered(2, problem_statement="No tags.")])
    first, second = env.tasks("train")
    assert [env.prompt(task)[-1].content for task in (first, second)] == ["Bug 1.", "No tags."]
    assert "SECRET" not in repr([first, env.prompt(first)])
    assert "7 turns" in env.prompt(first)[0].content


def test_splits_are_disjoint_and_stay_put_as_rows_are_added(env_of):
    some, more = (images(env_of([numbered(number) for number in range(count)])) for count in (300, 1000))
    assert sum(map(len, more)) == len(set.union(*more)) == 1000
    assert 70 < len(more[1]) < 130 and 70 < len(more[2]) < 130
    assert all(before < after for before, after in zip(some, more, strict=True))


def test_a_held_out_fix_or_issue_is_never_trained_on(env_of):
    rows = [numbered(number) for number in range(50)]
    reworded = [numbered(number, problem_statement=f"Fault {number}.") for number in range(50)]
    moved = [numbered(number, commit_hash=f"other{number}") for number in range(50)]
    env = env_of(rows + reworded + moved)
    for column in ("commit_hash", "problem_statement"):
        train, val, test = ({task.data[column] for task in env.tasks(split)} for split in SPLITS)
        assert train and val and test and not (train & val or train & test or val & test)


def test_small_files_holdout_0_and_eval_data(env_of):
    rows = [numbered(number) for number in range(3)]
    assert list(map(len, images(env_of(rows)))) == [1, 1, 1]
    assert list(map(len, images(env_of(rows, holdout=0)))) == [3, 0, 0]
    assert list(map(len, images(env_of(rows, training=False)))) == [3, 3, 3]
    assert images(env_of(rows, eval_rows=rows[2:])) == [{"image:0", "image:1"}, {"image:2"}, set()]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expected_output_json": "{}"}, "is empty"),
        ({"expected_output_json": ""}, "is empty"),
        ({"expected_output_json": "{"}, "not JSON"),
        ({"expected_output_json": '{"a": "GREEN"}'}, "must map test names"),
        ({"docker_image": None}, "no docker_image"),
    ],
)
def test_a_bad_row_is_skipped_and_named(env_of, changes, cause):
    with pytest.warns(UserWarning, match=f"rows0.jsonl:2: .*{cause}"):
        assert len(env_of([numbered(1), numbered(2, **changes)]).tasks("train")) == 1
    with pytest.raises(UsageError, match=cause):
        env_of([numbered(2, **changes)]).tasks("train")


def test_a_bad_argument_is_refused():
    with pytest.raises(UsageError, match="command_timeout must be a positive number"):
        R2e(command_timeout="long")


def test_a_summary_gives_names_without_files_colours_or_messages():
    log = """\
=== short test summary info ===
PASSED r2e_tests/test_1.py::test_printed_by_the_code_under_test
\x1b[36m=== short test summary info ===\x1b[0m\r
\x1b[32mPASSED\x1b[0m r2e_tests/test_1.py::\x1b[1mTestA::test_b[1-2]\x1b[0m\r
PASSED r2e_tests/test_1.py::test_minus[1 - 2]
PASSED r2e_tests/test_1.py::test_teardown
SKIPPED [1] r2e_tests/test_1.py:3: no reason
XFAIL r2e_tests/test_1.py::test_known
ERROR r2e_tests/test_1.py::test_teardown - OSError
ERROR r2e_tests/test_2.py - ImportError: std::vector
FAILED r2e_tests/test_1.py::test_liar - Exception: PASSED
=== 1 failed, 3 passed, 2 errors in 0.1s ===
"""
    assert statuses_in(log) == {
        "TestA.test_b[1-2]": "PASSED",
        "test_minus[1": "PASSED",
        "test_teardown": "ERROR",
        "": "ERROR",
        "test_liar": "FAILED",
    }
    assert statuses_in("PASSED r2e_tests/test_1.py::test_a\n1 passed") == {}


@given(st.dictionaries(st.text("ab_", min_size=1), st.text(" \n<>/=aé")))
def test_a_written_call_reads_back(parameters):
    assert first_call(f"Some thought.\n{Call('search', parameters)}\nMore.") == Call("search", parameters)


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        ("<function=a></function><function=b><parameter=x>1</parameter></function>", Call("a", {})),
        ("<function = a >\n<parameter = x ></function></parameter>", Call("a", {"x": "</function>"})),
        ("<think><function=finish></function></think><function=b></function>", Call("b", {})),
        ("<think>Perhaps <function=finish></function>", None),
        ("<function=a><parameter=x></think></parameter></function>", Call("a", {"x": "</think>"})),
        ("<function=a><parameter=x>cut off", Call("a", {})),
        ("", None),
    ],
)
def test_the_first_call_outside_thinking_counts(reply, call):
    assert first_call(Message("assistant", reply).text) == call


def test_the_expert_makes_changes_and_deletes_files_but_leaves_tests(tmp_path):
    changes = {
        "a.py": ("x = 1\ny = 2", "x = 1\ny = '$HOME'\n", None),
        "pkg/new.py": ("", "z = 3\n", "new file mode 100644"),
        "pkg/__init__.py": ("", "", "new file mode 100644"),
        "gone.py": ("w = 4\n", "", "deleted file mode 100644"),
        "test_a.py": ("old\n", "new\n", None),
    }
    diffs = []
    for path, (old, new, note) in changes.items():
        header = {"file": {"path": path}, "misc_line": note}
        diffs.append({"header": header, "old_file_content": old, "new_file_content": new})
        if old:
            (tmp_path / path).write_text(old)
    command = first_call(true_patch(Problem(None, {}, {"file_diffs": diffs}))).parameters["cmd"]
    subprocess.run(["bash", "-c", command], cwd=tmp_path, check=True)
    assert {str(file.relative_to(tmp_path)): file.read_text() for file in tmp_path.rglob("*.py")} == {
        "a.py": "x = 1\ny = '$HOME'\n",
        "pkg/new.py": "z = 3\n",
        "pkg/__init__.py": "",
        "test_a.py": "old\n",
    }
