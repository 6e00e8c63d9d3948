import json
from collections import Counter
from pathlib import Path

import pytest
import sympy
from grpoctl.envs.linalg import Linalg
from grpoctl.envs.linalg.tools import TOOLS, ToolError, run
from hypothesis import given
from hypothesis import strategies as st

from grpoctl import Context, Task, UsageError
from grpoctl.rollout.tools import read_plain

ORACLES = {
    "matrix_transpose": lambda m: m.T,
    "matrix_cofactor": lambda m: m.cofactor_matrix(),
    "determinant": lambda m: m.det(),
    "matrix_trace": lambda m: m.trace(),
    "frobenius_norm": lambda m: round(float(m.norm()), 2),
    "matrix_rank": lambda m: m.rank(),
}
THINK = "<think>Hm.</think>"
CALL = THINK + '<tool_call>{"name": "determinant", "arguments": {"matrix": [[1, 2], [3, 4]]}}</tool_call>'
BAD_CALL = CALL.replace(", [3, 4]", "")
RIGHT, WRONG = THINK + "<answer>-2.00</answer>", THINK + "<answer>2</answer>"


def make(**arguments):
    env = Linalg(**arguments)
    env.context = Context("test", Path(), max_turns=5)
    return env


def ending(replies, **arguments):
    env = make(**arguments)
    env.reset(Task("t", {"query": "?", "matrix": [[1, 2], [3, 4]], "chain": ["determinant"]}))
    steps = [env.step(read_plain(reply)) for reply in replies]
    return steps[-1] if steps[-1].done else env.stop()


def square(side):
    row = st.lists(st.integers(-3, 3), min_size=side, max_size=side)
    return st.lists(row, min_size=side, max_size=side)


@given(st.integers(2, 4).flatmap(square))
def test_the_tools_agree_with_sympy(matrix):
    for name, oracle in ORACLES.items():
        expected = oracle(sympy.Matrix(matrix))
        assert json.loads(run(name, {"matrix": matrix})) == (expected.tolist() if name in list(TOOLS)[:2] else expected)


def test_decimals_are_exact():
    assert run("matrix_rank", {"matrix": [[0.1, 0.2, 0.3], [0.3, 0.6, 0.9]]}) == "1"
    assert run("matrix_transpose", {"matrix": [[1.005, -0.001, 100]]}) == "[[1.01], [0], [100]]"


@pytest.mark.parametrize(
    "matrix", [[], [[]], [1], [[1, 2]], [[1], [1, 2]], [["1"]], [[True]], [[float("nan")]], [[1e300]], [[1] * 7] * 7]
)
def test_a_bad_matrix_is_the_callers_mistake(matrix):
    with pytest.raises(ToolError):
        run("determinant", {"matrix": matrix})


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([CALL, RIGHT], 1),
        ([CALL, WRONG], 0.2 / 1.2),
        ([CALL, CALL, RIGHT], 1.1 / 1.2),
        ([CALL] * 6 + [RIGHT], 0.9 / 1.2),
        ([BAD_CALL, CALL, RIGHT], 1.05 / 1.2),
        ([CALL, RIGHT.removeprefix(THINK)], 1.15 / 1.2),
        ([CALL, RIGHT + " So there."], 1.15 / 1.2),
        (["", CALL, RIGHT], (1.1 + 0.2 / 3) / 1.2),
        ([RIGHT], -0.3),
        ([CALL], -1),
        ([CALL, WRONG + RIGHT], -1),
    ],
)
def test_the_reward(replies, reward):
    step = ending(replies)
    assert (step.reward, step.success) == (pytest.approx(reward), reward == 1)


def test_without_thinking_a_bare_move_is_the_format():
    assert ending([CALL.removeprefix(THINK), RIGHT.removeprefix(THINK)], think=False).success
    assert ending([CALL, RIGHT], think=False).parts["format"] == 0


@pytest.mark.parametrize("levels", [[1], [1, 2], [1, 2, 3], [2, 3]])
def test_the_test_split_covers_every_tool_and_difficulty(levels):
    tasks = make(min_calls=levels[0], max_calls=levels[-1]).tasks("test")[:216]
    counts = Counter((task.difficulty, task.data["chain"][-1]) for task in tasks)
    assert counts == {(level, name): 36 // len(levels) for level in levels for name in ORACLES}
    assert all(len(task.data["chain"]) == task.difficulty for task in tasks)


def test_no_matrix_is_in_two_splits_and_rank_cannot_be_guessed():
    splits = [make().tasks(split) for split in ("train", "val", "test")]
    matrices = [{str(task.data["matrix"]) for task in tasks} for tasks in splits]
    assert len(set.union(*matrices)) == sum(map(len, matrices))
    asked = [sympy.Matrix(task.data["matrix"]) for task in splits[0] if task.data["chain"] == ["matrix_rank"]]
    assert 0.3 < sum(matrix.rank() == matrix.rows for matrix in asked) / len(asked) < 0.6


def test_the_experts_answers_are_sympys():
    for task in make().tasks("test")[:72]:
        env, expected = make(), sympy.Matrix(task.data["matrix"])
        env.reset(task)
        for name in task.data["chain"]:
            expected = ORACLES[name](expected)
            env.step(read_plain(env.expert()))
        step = env.step(read_plain(env.expert()))
        assert step.success
        assert json.loads(step.info["truth"]) == (expected.tolist() if hasattr(expected, "tolist") else expected)


def test_check_passes_and_plays_the_cheats(cli, tiny_model):
    result = cli.json("check", "--env", "linalg", "--model", tiny_model)
    assert result["passed"] and result["policies"]["cheat: answer without a tool"]["mean_reward"] == pytest.approx(-0.3)
    assert "matrix_rank(matrix: number[][])" in result["prompt"]


def test_tasks_can_come_from_a_data_set(cli, write):
    steps = json.dumps([{"matrix_transpose": [[1, 3], [2, 4]]}, {"matrix_trace": 5}])
    row = {"query": "Transpose [[1, 2], [3, 4]], then the trace.", "stepwise_ground_truths": steps}
    command = ["eval", "--env", "linalg", "--policy", "expert", "--data"]
    for truth, success in (("5.0", 1), ("6", 0)):
        path = write(f"rows{success}.jsonl", json.dumps(row | {"ground_truth": truth}))
        assert cli.json(*command, path)["success_rate"] == success
    assert "bad.jsonl:1" in cli(*command, write("bad.jsonl", json.dumps(row)), status=2).output


@pytest.mark.parametrize("recipe", ["linalg-zero", "linalg-small", "linalg-chains"])
def test_the_expert_succeeds_under_each_recipe(cli, recipe):
    assert cli.json("eval", "--recipe", recipe, "--policy", "expert", "--seeds", "0:6")["success_rate"] == 1


def test_bad_arguments_are_named(cli):
    with pytest.raises(UsageError, match="min_calls must be from 1 to max_calls, 2, not 3"):
        make(min_calls=3, max_calls=2)
    assert (
        "1, 2 or 3" in cli("eval", "--env", "linalg", "--policy", "noop", "--env-arg", "max_calls=4", status=2).output
    )
