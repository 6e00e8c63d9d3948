"""A row that a reward cannot read is refused before anything is played."""

import json

import pytest

from grpoctl import Context, Task, UsageError
from grpoctl.core.settings import RewardSettings
from grpoctl.rollout.grading.functions import RewardFunctions

GOOD = {"Answer": "7", "letter": "B", "schema": {"type": "object"}, "tools": [{"name": "f"}]}
BAD = [
    ("numeric", "Answer", ["seven", "", "3 or 4", True, float("nan"), {"ground_truth": 7}, "{'ground_truth': 7}"]),
    ("numeric", "Answer", [["7", "seven"], r"7\pi"]),
    ("math", "solution", [{"ground_truth": "7"}, r"\frac{1}{", r"\boxed{7", "and then some more words " * 3]),
    ("choice", "letter", [2, "a moss"]),
    ("combined", "schema", ["{", {"type": "thing"}]),
    ("combined", "tools", ["f", [{"parameters": {}}]]),
]


def test_the_first_bad_row_is_named_with_its_reward(tmp_path):
    args = {
        "math": {"column": "solution"},
        "choice": {"column": "letter"},
        "combined": {"json_schema": 1, "tool_call": 1},
    }
    good = [Task(str(n), GOOD | {"Answer": n, "solution": f"x^{{{n}}}"}) for n in range(600)] + [Task("blank")]
    with RewardFunctions(RewardSettings(functions=["numeric", *args], args=args), Context("o", tmp_path)) as functions:
        functions.check_rows(good)
        for name, column, cells in BAD:
            for cell in cells:
                bad = Task("bad", GOOD | {column: cell}, source="rows.jsonl:602")
                with pytest.raises(UsageError, match=rf"^rows.jsonl:602: the reward {name} cannot read"):
                    functions.check_rows([*good[: 600 * (cell == "seven")], bad])


def test_a_fault_that_gives_its_own_cure_gets_no_other(tmp_path):
    with RewardFunctions(RewardSettings(functions=["choice"]), Context("o", tmp_path)) as functions:
        with pytest.raises(UsageError, match=r"choice\.index_from=1 where 1 does\.$"):
            functions.check_rows([Task("index", {"answer": 2})])
        with pytest.raises(UsageError, match="Mend or remove that row"):
            functions.check_rows([Task("words", {"answer": "a moss"})])


@pytest.fixture
def collect(cli, write):
    write("rows.jsonl", "\n".join(json.dumps({"prompt": f"Say {n}", "answer": n}) for n in [7, "few", 8, "many"]))
    write("say.py", "def say(messages):\n    return '7'\n")
    options = ["--data", "rows.jsonl", "--reward", "numeric", "--policy", "say.py:say", "--num-generations", 1]
    return lambda status: cli("collect", *options, "--name", "said", status=status)


def test_bad_references_are_usage_errors_by_line(collect):
    message = " ".join(collect(2).stderr.split())
    assert "rows.jsonl:2" in message and "'few'" in message and "1 more: rows.jsonl:4" in message


def test_a_run_that_began_unchecked_still_resumes(cli, collect, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(RewardFunctions, "check_rows", lambda *_: None)
        collect(0)
    assert cli.json("resume", "said")["errors"] == 2
