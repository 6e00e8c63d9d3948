import ast
import random

import pytest
from grpoctl.envs.swe import Swe
from grpoctl.envs.swe.bundled import FOLDER, PACKAGES, bundled_problems
from grpoctl.envs.swe.replies import code_blocks
from grpoctl.envs.swe.scripts import expert_reply
from grpoctl.envs.swe.stubs import make_stub
from grpoctl.envs.swe.tasks.index import Index
from grpoctl.envs.swe.tasks.mining import mine
from grpoctl.envs.swe.tasks.project import Project, read_folder

from grpoctl import UsageError, content_id

PROBLEMS = [problem for problems in bundled_problems().values() for problem in problems]
on_bubblewrap = pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)


def test_the_splits_are_large_enough_and_share_no_package(listing):
    splits = {split: listing().tasks(split) for split in PACKAGES}
    ids = [task.id for tasks in splits.values() for task in tasks]
    assert len(ids) == len(set(ids)) >= 100
    assert len(splits["test"]) >= 30 and splits["val"]
    packages = [name for tasks in splits.values() for name in {task.id.partition(".")[0] for task in tasks}]
    assert sorted(packages) == sorted(path.name for path in FOLDER.iterdir() if path.is_dir())


def test_task_ids_and_their_order_never_change(listing):
    assert content_id([[task.id for task in listing().tasks(split)] for split in PACKAGES]) == "9b95c4cdf296de0c"


def test_every_index_was_mined_from_the_files_as_they_are():
    stale = {problem.target.path for problem in PROBLEMS if problem.index.fingerprint != problem.project.fingerprint}
    assert not stale, "run: python -m grpoctl.envs.swe.bundled"


@on_bubblewrap
def test_mining_a_package_again_gives_its_index(sandbox_context):
    mined, shipped = mine(Project(read_folder(FOLDER / "calc")), sandbox_context), Index.read(FOLDER / "calc.json")
    assert (mined.targets, mined.tests, mined.scopes) == (shipped.targets, shipped.tests, shipped.scopes)


def test_max_lines_keeps_the_easiest_tasks(listing):
    easy = listing(max_lines=1).tasks("train")
    assert len(easy) >= 50 and {task.difficulty for task in easy} == {1}
    assert max(task.difficulty for task in listing().tasks("train")) > 10


def test_the_prompt_shows_the_stub_and_the_failing_tests(listing):
    task = next(task for task in listing().tasks("train") if task.id.startswith("arith.basic.add-"))
    system, user = listing().prompt(task)
    assert system.content.endswith("Turns: 3.")
    assert user.content == (
        'Implement `add` in arith/basic.py:\n```python\ndef add(a, b):\n    """Return a plus b."""\n'
        "    raise NotImplementedError\n```\nFailing: tests/test_basic.py::test_add"
    )


def test_every_expert_reply_restores_its_file():
    for problem in PROBLEMS:
        original = problem.project.files[problem.target.path]
        stub = make_stub(original, problem.target.function)
        files = {problem.target.path: stub.text}
        tools = {"read_file": files.get, "write_file": files.__setitem__, "run_tests": str, "FINAL": str}
        assert ast.dump(ast.parse(stub.text)) != ast.dump(ast.parse(original))
        exec(*code_blocks(expert_reply(problem, stub)), tools)
        assert files == {problem.target.path: original.decode()}


@on_bubblewrap
@pytest.mark.parametrize("task", [problem.target.id for problem in random.Random(0).sample(PROBLEMS, 8)])
def test_the_expert_scores_one_and_doing_nothing_zero(play, task):
    expert, idle = play(task, max_turns=3), play(task, max_turns=3)
    solved = expert.step(expert.env.expert())
    assert (solved.done, solved.reward, solved.success) == (True, 1.0, True)
    assert not idle.step("").done
    assert (idle.env.stop().reward, "tampering" in solved.info) == (0.0, False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_lines": 0}, "positive number"),
        ({"timeout": "soon"}, "positive number"),
        ({"install": "freezegun"}, "repo too"),
        ({"repo": "https://name:token@example.invalid/repo.git"}, "credentials"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(UsageError, match=message):
        Swe(**args)
