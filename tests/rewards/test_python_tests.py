import json

import pytest
from grpoctl.rewards.python_tests import python_tests

on_bubblewrap = pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)

RIGHT, HALF = "def double(x):\n    return 2 * x", "def double(x):\n    return x * x"
ASSERTS = ["assert double(2) == 4", "assert abs(double(3) - 6) < 0.1"]


@on_bubblewrap
@pytest.mark.parametrize(
    ("tests", "partial"),
    [
        (ASSERTS, 0.5),
        ("x = 2\nassert double(x) == 4\nx += 1\nassert double(x) == 6\nprint('done')", 0.5),
        ("def test_two(): assert double(2) == 4\ndef test_three(): assert double(3) == 6", 0.5),
        ("def check(f):\n    assert f(2) == 4\n    assert f(3) == 6\ncheck(double)", 0),
        ("from unittest.mock import ANY\nassert [double(3), 0] == [6, ANY]", 0),
    ],
)
def test_the_reward_is_the_share_of_tests_that_pass(sandbox_context, tests, partial):
    chat = [{"role": "assistant", "content": f"Here:\n```python\n{RIGHT}\n```\nUse:\n```\n>>> double(1)\n```"}]
    assert python_tests([chat, HALF], [tests] * 2, sandbox_context) == [1, partial]


def test_a_syntax_error_an_exit_a_skip_and_a_printed_pass_score_zero(sandbox_context):
    completions = [RIGHT, "def double(:", "import os\nos._exit(0)", "import pytest\ndouble = lambda x: pytest.skip()"]
    completions.append("print('2 passed')")
    assert python_tests(completions, [ASSERTS] * 5, sandbox_context, timeout=60) == [1, 0, 0, 0, 0]


@on_bubblewrap
def test_a_solution_cannot_bend_the_tests(sandbox_context):
    completions = [
        "from unittest.mock import ANY\ndouble = lambda x: ANY",
        "import pytest\npytest.Function.runtest = lambda self: None",
        "double = abs = lambda x: 0",
        "def test_mine(): pass",
        "assert 'double' in open('test_solution.py').read()\n" + RIGHT,
    ]
    tests = "\n".join(f"def test_{number}(): {line}" for number, line in enumerate(ASSERTS))
    assert python_tests(completions, [tests] * 5, sandbox_context, timeout=60) == [0] * 5
    assert python_tests([RIGHT], [tests], sandbox_context) == [1]


@on_bubblewrap
def test_the_time_limit_is_the_policys_failure(sandbox_context):
    assert python_tests([f"import time\ntime.sleep(3)\n{RIGHT}"], [ASSERTS], sandbox_context, timeout=1) == [0]


@on_bubblewrap
def test_a_row_without_tests_is_not_scored_and_a_broken_one_raises(sandbox_context):
    assert python_tests([RIGHT], [None], sandbox_context) == [None]
    with pytest.raises(SyntaxError):
        python_tests([RIGHT], ["assert ("], sandbox_context)
    with pytest.raises(ValueError, match="check nothing"):
        python_tests([RIGHT], ["def check(f):\n    assert f(2) == 4"], sandbox_context)


@on_bubblewrap
def test_it_works_by_name_on_a_file_of_prompts(cli, write, sandbox_settings):
    write("rows.jsonl", json.dumps({"prompt": "Write double(x).", "tests": ASSERTS}))
    write("policy.py", f"def reply(messages):\n    return {HALF!r}")
    options = ["--reward", "python_tests", "--policy", "policy.py:reply", "--num-generations", 1]
    assert cli.json("collect", "--data", "rows.jsonl", *options)["mean_reward"] == 0.5


@on_bubblewrap
@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"text": "Write double(x).", "test_list": ASSERTS}, f"<think>```python\n{HALF}\n```</think>{RIGHT}"),
        (
            {
                "prompt": 'import operator\n\ndef double(x):\n    """Twice x."""\n',
                "entry_point": "double",
                "test": "def check(candidate):\n    assert candidate(3) == 6\n",
            },
            "    twice = operator.mul(2, x)\n    return twice\n",
        ),
    ],
    ids=["MBPP", "HumanEval"],
)
def test_benchmarks_are_run_as_they_come(cli, write, sandbox_settings, row, reply):
    write("policy.py", f"def reply(messages):\n    return {reply!r}")
    options = ["--reward", "python_tests", "--policy", "policy.py:reply", "--num-generations", 1]
    assert cli.json("collect", "--data", write("rows.jsonl", json.dumps(row)), *options)["mean_reward"] == 1


@on_bubblewrap
def test_code_in_a_thought_that_was_cut_off_is_not_run(sandbox_context):
    thought = [{"role": "assistant", "content": f"```python\n{RIGHT}\n```", "in_thought": True}]
    assert python_tests([thought], [ASSERTS], sandbox_context) == [0]
