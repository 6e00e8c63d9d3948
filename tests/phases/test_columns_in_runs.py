from pathlib import Path

import pytest
from warm_starts import save_rows

from grpoctl import UsageError
from grpoctl.core.layers import build
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run, update_run
from grpoctl.session.data.warm_start_rows import from_file
from grpoctl.session.settings.configuration import Asked, configure

ROWS = [{"q": f"{n}+1", "meta": {"gold": n + 1}, "wrong": n, "note": "x"} for n in range(12)]
COLUMNS = ["--prompt", "Add {q}", "--answer", "meta.gold", "--system", "Be brief."]
ADDER = """
    def reply(messages):
        return str(sum(map(int, messages[-1]["content"].removeprefix("Add ").split("+"))))
"""


@pytest.fixture
def adding(write):
    policy = write("adder.py", ADDER) + ":reply"
    return ["--data", save_rows(ROWS), "--reward", "numeric", "--policy", policy, "--num-generations", 1]


def test_a_run_says_and_stores_its_columns_and_later_runs_inherit_them(cli, adding):
    said = cli("collect", *adding, *COLUMNS).stderr
    assert said.count("prompt from q; answer from meta.gold; unused, unless a reward asks for them: wrong, note.") == 1
    (stored,) = cli.json("show", "run1")["provenance"]["columns"].values()
    assert stored == {"prompt": ["Add {q}"], "answer": "meta.gold", "carried": [], "unused": ["wrong", "note"]}
    for command in (["eval", "run1"], ["rescore", "run1", "--reward", "exact_match"]):
        result = cli.json(*command)
        assert result["mean_reward"] == 1
        assert cli.json("show", result["run"])["settings"]["rollout"]["system"] == "Be brief."
    with open_home() as home:
        for kind in ("sft", "train"):
            settings, _ = configure(home, kind, Asked({"train.from_run": "run1"}))
            assert (settings.data.prompt, settings.data.answer, settings.rollout.system) == tuple(COLUMNS[1::2])
    other = cli("eval", "run1", "--data", save_rows([{"prompt": "1+1", "answer": 2}], "other.jsonl"))
    assert "chosen for another file: data.prompt, data.answer" in other.stderr
    Path("rows.jsonl").unlink()
    assert cli.json("rescore", "run1")["mean_reward"] == 1


def test_columns_that_nothing_would_read_are_refused(cli):
    assert "reads none" in cli("collect", "--env", "extract", "--answer", "a", status=2).stderr


def test_a_column_that_few_rows_fill_is_none_in_the_others(cli, write):
    rows = [{"prompt": "a", "split": "train"}, {"prompt": "b", "split": "test", "hint": "h"}]
    reward = write("r.py", "def score(completion, hint):\n    return float(hint is None)") + ":score"
    assert cli.json("collect", "--data", save_rows(rows), "--reward", reward, "--policy", "noop")["mean_reward"] == 1


def test_a_generated_task_that_repeats_is_a_warning(cli, write):
    source = """
        from grpoctl import Env, Message, Step, Task
        class Twice(Env):
            def tasks(self, split): return [Task("a", {"n": 1}), Task("a", {"n": 1})]
            def reset(self, task): return [Message("user", "?")]
            def step(self, reply): return Step(reward=1, done=True)
    """
    assert (
        "repeat an earlier one" in cli("collect", "--env", write("t.py", source) + ":Twice", "--policy", "noop").stderr
    )
    assert cli.json("show", "run1")["result"]["tasks"] == 2


def test_a_relative_repo_is_stored_as_an_absolute_path(home):
    Path("project").mkdir()
    with open_home(create=True) as opened:
        settings, _ = configure(opened, "collect", Asked({"env.name": "swe", "env.args.repo": "project"}))
    assert settings.env.args["repo"] == str(Path("project").resolve())


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 5000 + "]" * 5000, "env.args" + ".a" * 5000 + " = 1", "[" + "a." * 5000 + "a]"], ids=len
)
def test_deeply_nested_toml_is_refused(cli, write, text):
    assert "nests over 64 levels" in cli("collect", "--config", write("deep.toml", text), status=2).stderr


def learnt(kind, rows, name="rows.jsonl", **settings):
    layer = {f"warm_start.{key}": value for key, value in settings.items()} | {"rollout.system": "Be brief."}
    (example,) = from_file(build({"warm_start.data": save_rows(rows, name), **layer}), kind)
    return [[message.content for message in side.messages] for side in example.sides]


def test_warm_starts_take_the_same_columns(home):
    assert learnt("sft", ROWS[:1], "a.jsonl", prompt="Add {q}", answer="meta.gold") == [["Be brief.", "Add 0+1", "1"]]
    assert learnt("sft", [{"instruction": "Add", "input": "1", "output": "2"}]) == [["Be brief.", "Add\n\n1", "2"]]
    pair = {
        "system": "Be kind.",
        "question": "Q",
        "chosen": str([{"role": "assistant", "content": "A"}]),
        "rejected": "B",
    }
    assert learnt("dpo", [pair], "b.jsonl") == [["Be brief.\n\nBe kind.", "Q", reply] for reply in "AB"]


@pytest.mark.parametrize(
    ("kind", "row", "option"),
    [
        ("dpo", {"query": "Six sevens?", "chosen": "It is 42", "rejected": "It is 41"}, "--prompt query"),
        ("dpo", {"chosen": "42", "rejected": "41"}, "--prompt ''"),
        ("sft", {"text": "Six sevens?", "response": "42"}, "--answer response"),
        ("sft", {"prompt": "Six sevens?", "output": "42", "answer": 42}, "--answer output"),
    ],
)
def test_examples_with_two_readings_are_refused(home, kind, row, option):
    with pytest.raises(UsageError, match=option):
        learnt(kind, [row])


def as_begun_by_0_1(name, path=None):
    """Such a run has no record of its columns. With `path`, it read that file in place of its own."""
    with open_home() as home:
        run = get_run(home, name)
        settings = run.settings | {"data": run.settings["data"] | {"answer": None} | ({"path": path} if path else {})}
        provenance = {key: value for key, value in run.provenance.items() if key != "columns"} | {"hashes": {}}
        update_run(home, name, settings=settings, provenance=provenance, status="interrupted", result=None)


def test_a_run_of_0_1_keeps_the_columns_that_it_began_with(cli):
    rows = [{"prompt": "Hi", "reward_model": {"ground_truth": "7"}}]
    options = ["--reward", "length", "--policy", "noop", "--answer", ""]
    cli("collect", "--data", save_rows(rows), *options)
    as_begun_by_0_1("run1")
    with open_home() as home:
        assert configure(home, "eval", Asked({"model.adapter": "run1"}))[0].data.answer == ""
    assert "no answer column" in cli("resume", "run1").stderr


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi", "system": "Be brief."}, "never given the column system"),
        ({"text": "Hi", "instruction": "Greet.", "output": "Hi"}, "took text for the prompt, in place of instruction"),
    ],
)
def test_a_run_of_0_1_that_misread_its_file_says_so(cli, row, cause):
    cli("collect", "--data", save_rows([{"text": "Hi"}]), "--reward", "length", "--policy", "noop")
    as_begun_by_0_1("run1", save_rows([row], "misread.jsonl"))
    error = cli.json("resume", "run1", status=2)["error"]
    assert "misread that file" in error and cause in error
