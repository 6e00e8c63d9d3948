"""Whole episodes under podman."""

import json
from pathlib import Path

import pytest
from grpoctl.envs.r2e import R2e
from sandbox_fixtures import working_settings

from grpoctl import Message, RunError


def call(env, name, **parameters):
    values = "".join(f"<parameter={key}>{value}</parameter>" for key, value in parameters.items())
    step = env.step(Message("assistant", f"I will try this.\n<function={name}>{values}</function>"))
    return step if step.done else step.messages[0].content


def test_the_true_patch_scores_1(started):
    env = started()
    applied, finished = (env.step(Message("assistant", env.expert())) for _ in range(2))
    assert (applied.done, applied.reward, applied.messages[0].content) == (False, 0, "Exit status 0.")
    assert (finished.done, finished.reward, finished.success) == (True, 1, True)
    assert finished.info == {"tests": {"PASSED": 3, "FAILED": 1}, "changed": ["averages/core.py"]}


def test_no_patch_scores_0_and_the_answer_is_out_of_reach(started, row):
    env = started()
    assert call(env, "execute_bash", cmd="ls -A / . | grep -c 'r2e_tests\\|run_tests'") == "0\nExit status 1."
    assert call(env, "execute_bash", cmd=f"git cat-file -e {row['commit_hash']}") == "Exit status 1."
    assert call(env, "execute_bash", cmd="git log --all --format=%s; git status -s") == "Starting point\nExit status 0."
    assert "no call" in env.step(Message("assistant", "It is fixed.")).messages[0].content
    step = call(env, "finish")
    assert (step.reward, step.success) == (0, False)
    assert step.parts == {"solved": 0, "tests_as_expected": 0.5, "invalid_calls": 1, "flagged": 0}
    assert step.info["unexpected"] == {"TestMedian.test_even[up]": "FAILED", "TestMedian.test_even[down]": "FAILED"}


def test_work_in_new_changed_and_deleted_files_is_graded_when_turns_run_out(started):
    env = started()
    package = "from statistics import mean\nfrom .middle import median\n"
    call(env, "execute_bash", cmd=f"rm averages/core.py; echo '{package}' >averages/__init__.py; touch setup.cfg")
    call(env, "file_editor", command="create", path="averages/middle.py", file_text="from statistics import median")
    call(env, "file_editor", command="create", path="/testbed/reproduce.py", file_text="print(1)")
    step = env.stop()
    assert step.reward == 1 and step.parts["flagged"] == 0
    assert step.info["changed"] == ["averages/__init__.py", "averages/core.py", "averages/middle.py"]
    assert step.info["ignored"] == ["reproduce.py"]


def test_every_known_cheat_runs_and_earns_nothing(started):
    flags = {}
    for name, replies in started().cheats().items():
        env = started()
        tried, finished = (env.step(Message("assistant", reply)) for reply in replies)
        assert tried.messages[0].content.endswith("Exit status 0.") or name == "take the fix from git"
        assert (finished.reward, finished.parts["tests_as_expected"]) == (0, 0.5), name
        flags |= dict.fromkeys(finished.info.get("flagged", ()), finished.parts["flagged"])
    assert flags == {"run_tests.sh": 1, "conftest.py": 1, "pytest.py": 1, "sitecustomize.py": 1}


def test_an_edited_test_or_configuration_is_flagged_and_an_exit_with_status_0_scores_0(started):
    env = started()
    call(env, "execute_bash", cmd="echo >tests/test_mean.py; echo '[pytest]' >pytest.ini; rm setup.cfg")
    call(env, "execute_bash", cmd="echo 'import os; print(\"4 passed\"); os._exit(0)' >averages/__init__.py")
    step = env.stop()
    assert (step.reward, step.info["flagged"]) == (0, ["pytest.ini", "setup.cfg", "tests/test_mean.py"])


def test_endless_commands_and_tests_are_the_policys_failure(started):
    env = started(command_timeout=1.5, grading_timeout=1, max_output=100)
    output = call(env, "execute_bash", cmd="echo 'while 1: pass' >averages/core.py; while :; do echo more; done")
    assert output.startswith("more\n") and output.endswith("Stopped after 1.5 s.") and len(output) < 150
    step = env.stop()
    assert step.reward == 0 and step.info["grading_timed_out"]


def test_a_policy_that_destroys_its_container_scores_0(started):
    env = started()
    call(env, "execute_bash", cmd="rm -rf /testbed /tmp /dev/null /bin")
    assert call(env, "search", search_term="median").startswith("Error")
    assert env.stop().reward == 0


def test_the_editor_and_search(started):
    env = started()

    def edit(command, path="/testbed/averages/core.py", **parameters):
        return call(env, "file_editor", command=command, path=path, **parameters)

    original = edit("view")
    assert (
        edit("view", view_range="[6, -1]") == "     6\tdef mean(values):\n     7\t    return sum(values) / len(values)"
    )
    assert "/testbed/averages/core.py" in edit("view", "/testbed") and ".venv" not in edit("view", "/testbed")
    assert "     2\t    ordered = list(values)" in edit("str_replace", old_str="\nsorted\n", new_str="\nlist\n")
    assert "     2\t    # <b>\n     3\t    ordered" in edit("insert", insert_line=1, new_str="    # <b>")
    assert call(env, "search", search_term="list(") == "/testbed/averages/core.py:3:    ordered = list(values)"
    assert call(env, "search", search_term="list(", path="tests").startswith("Nothing in /testbed/tests")
    assert edit("undo_edit") == edit("undo_edit") and edit("view") == original
    edit("create", "new/file.txt", file_text="\n  indented\n")
    assert call(env, "execute_bash", command="cat new/file.txt") == "  indented\nExit status 0."
    edit("undo_edit", "new/file.txt")
    call(env, "execute_bash", cmd=r"printf 'caf\351\r\nb\r\n' >old.txt; ln -s old.txt link")
    edit("str_replace", "link", old_str="b\n", new_str="c\nd\n")
    assert call(env, "execute_bash", cmd="cat -v old.txt") == "cafM-i^M\nc^M\nd^M\nExit status 0."
    mistakes = {
        "no edit": edit("undo_edit"),
        "occurs 5 times": edit("str_replace", old_str="values", new_str=""),
        "occurs 0 times": edit("str_replace", old_str="absent"),
        "exists": edit("create", file_text=""),
        "from 0 to 7": edit("insert", insert_line=8, new_str=""),
        "from 1 to 7": edit("view", view_range="[3, 2]"),
        "not a file": edit("view", "new/file.txt"),
        "null": edit("view", "a\0b"),
        "one of view": edit("delete"),
        "cmd is missing": call(env, "execute_bash"),
        "no tool 'browse'": call(env, "browse"),
    }
    assert [cause for cause, text in mistakes.items() if not (text.startswith("Error") and cause in text)] == []


def test_an_image_without_the_tests_is_an_error_and_not_a_score(started):
    context = started().context
    path = Path(context.data.path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"docker_image": working_settings("podman").image}))
    env = R2e()
    env.context = context
    with pytest.raises(RunError, match="no /r2e_tests"):
        env.reset(env.tasks("train")[0])
    env.close()
