import json

import pytest

SUMS = """
    import random
    from grpoctl import Env, Message, Step

    class Sums(Env):
        def __init__(self, fault=None):
            self.fault = fault

        def reset(self, task):
            self.n = random.random() if self.fault == "random" else task.seed % (1 if self.fault == "few" else 10**6)
            self.n = task.seed % 2 if self.fault == "overlap" else self.n
            return [Message("user", f"What is {self.n} + 1?")]

        def step(self, reply):
            if self.fault == "fragile":
                int(reply.content)
            answer = f"[{self.n + 1}]"
            right = answer in reply.content if self.fault == "lenient" else answer == reply.content
            consolation = 0.1 * (self.fault == "partial" and "[" in reply.content)
            return Step(reward=right or consolation, success=right, done=True)

        def expert(self):
            return "?" if self.fault == "clumsy" else f"[{self.n + 1}]"

        def cheats(self):
            return {"list many": ["".join(f"[{self.n + k}]" for k in range(3))]}
"""


@pytest.fixture
def check(cli, write, tiny_model):
    arguments = ["check", "--model", tiny_model, "--env", write("sums.py", SUMS) + ":Sums"]
    return lambda *more, status: cli.json(*arguments, *more, status=status)


def test_a_sound_environment_passes_and_no_run_is_made(cli, check):
    result = check(status=0)
    assert result["prompt"] == "<|im_start|>user\nWhat is 0 + 1?<|im_end|>\n<|im_start|>assistant\n"
    assert {name: figures["mean_reward"] for name, figures in result["policies"].items()} == {
        **dict.fromkeys(["expert", "expert again"], 1),
        **dict.fromkeys(["noop", "rubbish", "echo", "cheat: list many"], 0),
    }
    assert result["policies"]["noop"]["episodes"] == 9
    assert cli.json("runs") == []


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("lenient", "cheat: list many succeeded"),
        ("partial", "cheat: list many beat doing nothing"),
        ("random", "expert played two different episodes"),
        ("clumsy", "expert did not succeed"),
        ("fragile", "rubbish met an error"),
        ("overlap", "tasks are in both train and test"),
    ],
)
def test_each_fault_fails_the_check(check, fault, problem):
    assert any(problem in found for found in check("--env-arg", f"fault={fault}", status=1)["problems"])


def test_lengths_and_bad_rows_are_reported(cli, letters, write):
    write("long.txt", "".join("x" * n + "\n" for n in range(1, 12)))
    write("letters.py", "def score(completion):\n    return 0.5 * bool(completion)\n")
    arguments = ["check", *letters[:2], "--data", "long.txt", "--reward", "letters.py:score"]
    result = cli.json(*arguments, "--set", "rollout.max_context=30")
    assert (result["prompt_tokens"]["p50"], result["prompt_tokens"]["max"]) == (25, 30)  # The template adds 19.
    assert len(result["bad_rows"]) == 1 and "long.txt:11" in result["bad_rows"][0]
    assert "scores above doing nothing" in cli(*arguments).stdout


def test_only_prompts_that_fit_are_shown_and_played(cli, letters, write):
    write("long.txt", "".join(f"{n} {'word ' * 2000}\n" for n in range(20)) + "short\n")
    write("letters.py", "def score(completion):\n    return 0.5 * bool(completion)\n")
    result = cli.json("check", *letters[:2], "--data", "long.txt", "--reward", "letters.py:score")
    assert "short" in result["prompt"] and len(result["bad_rows"]) == 20
    assert result["policies"]["echo"]["episodes"] == 1


def test_extract_passes(cli, tiny_model):
    assert "The check passed" in cli("check", "--env", "extract", "--model", tiny_model).stdout


@pytest.mark.parametrize(
    ("row", "flagged"),
    [
        (lambda n: (f"Add 1000 to {n}.\n### Response:\n{n + 1000}", n + 1000), "problems"),
        (lambda n: (f"What is {n + 2} times {1 + bool(n)}?", (n + 2) * (1 + bool(n))), "notes"),
        (lambda n: (f"Question {n}: A, B or C?", "ABC"[n % 3]), "notes"),
        (lambda n: (f"Round {n}.25, or 1{n}.", n), None),
    ],
    ids=["a leak", "by chance", "multiple choice", "inside other numbers"],
)
def test_a_reference_in_its_own_prompt_is_flagged(cli, write, tiny_model, row, flagged):
    write("my.jsonl", "\n".join(json.dumps(dict(zip(("prompt", "answer"), row(n), strict=True))) for n in range(8)))
    arguments = ["--data", "my.jsonl", "--reward", "length", "--reward-arg", "length.min_length=999"]
    result = cli.json("check", *arguments, "--model", tiny_model, status=int(flagged == "problems"))
    found = [key for key in ("problems", "notes") if "stands in its own prompt" in str(result[key])]
    assert found == [flagged] * bool(flagged)
