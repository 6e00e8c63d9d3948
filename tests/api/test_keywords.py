"""Options as keywords, and data, rewards, policies and environments as objects."""

import functools
import inspect
import json
import logging
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
import typer

import grpoctl
from grpoctl import Env, Message, Step, UsageError
from grpoctl.api.options import PANELS, keyword, options_of
from grpoctl.cli import app

ROWS = [{"prompt": f"Say {n}.", "answer": f"00{n}"} for n in range(4)]
collect = functools.partial(grpoctl.collect, policy=lambda messages: messages[-1]["content"], num_generations=1)
pytestmark = pytest.mark.usefixtures("home")


def size(completion):
    return len(completion)


def stored_tasks(run):
    return grpoctl.sql(f"SELECT task_id, data FROM task_records WHERE run = '{run}' ORDER BY task_id")


def test_every_option_of_a_command_is_a_keyword_of_its_function():
    for name, command in typer.main.get_command(app).commands.items():
        if name not in ("demo", "chat"):
            function = getattr(grpoctl, {"eval": "evaluate", "serve": "serving"}.get(name, name))
            known = {*inspect.signature(function).parameters, *(options_of(name) if name in PANELS else ())}
            flags = {keyword(option.opts[0]) for option in command.params if option.opts[0].startswith("--")}
            assert flags - known <= {"json", "hub", "try"}, name  # Python reserves `try`, so that is `try_`.


@pytest.mark.parametrize("names", [["a.txt", "b c.txt@2"], ["a.txt", "owner/set@test@2"]])
def test_a_list_of_files_or_data_sets_is_a_mixture_and_not_their_names_as_prompts(write, monkeypatch, names):
    write("a.txt", "Summarise notes.txt")
    write("b c.txt", "Go.")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: datasets.Dataset.from_list([{"prompt": "Go."}]))
    collect(data=names, reward=size, name="listed")
    collect(data=["Summarise notes.txt", "Go."], reward=size, name="rows")
    for run in ("listed", "rows"):
        assert {json.loads(task["data"])["prompt"] for task in stored_tasks(run)} == {"Summarise notes.txt", "Go."}


def test_keywords_become_settings_and_stand_above_them():
    grpoctl.collect(
        {"rollout.max_turns": 3, "run.seed": 5},
        env="linalg",
        env_arg={"think": False},
        reward=[("length", 0.5)],
        reward_arg={"length": {"max_length": numpy.int64(9)}},
        policy="expert",
        seeds=range(0, 4, 2),
        max_turns=4,
        num_generations=1,
        set=["rollout.retries=0"],
    )
    run = grpoctl.show("run1")
    wanted = {"max_turns": 4, "seeds": "0:4:2", "retries": 0}
    assert {key: run["settings"]["rollout"][key] for key in wanted} == wanted
    assert run["settings"]["env"]["args"] == {"think": False} and run["settings"]["run"]["seed"] == 5
    assert run["settings"]["reward"]["functions"] == ["length@0.5"]
    assert run["settings"]["reward"]["args"] == {"length": {"max_length": 9}} and run["stored_episodes"] == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        ({"model": object()}, "Give its Hub id or its folder"),
        ({"reward": [7]}, "7 is no reward"),
        ({"data": []}, "no rows"),
        ({"data": {"prompt": "a"}}, "not a dict"),
        ({"data": ["a.jsonl", "Say 1."]}, "row 1 names a file"),
        ({"data": ["Say 1.", "a.txt@2"]}, "row 2 names a file"),
        ({"data": ["a.jsonl@70%", "b.jsonl@30%"]}, "a.jsonl@70%"),
        ({"data": ["a.tsv", "b.txt"]}, "Cannot read a.tsv"),
        ({"data": [{"prompt": "a"}, 7]}, "Row 2 must be"),
        ({"data": [{"prompt": "a", "picture": object()}]}, "Row 1 .* holds a object"),
        ({"data": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "may never end"),
    ],
)
def test_what_cannot_be_used_is_refused(keywords, message):
    with pytest.raises(UsageError, match=message):
        collect(**{"data": ROWS, "reward": size} | keywords)


def test_rows_in_memory_give_the_tasks_of_the_same_file():
    rows = [row | {"hint": [1, 2] if place else None} for place, row in enumerate(ROWS)]
    frame = pandas.DataFrame(rows)
    frame.to_json("rows.jsonl", orient="records", lines=True)
    forms = [
        Path("rows.jsonl"),
        iter(rows),
        datasets.Dataset.from_list(rows).with_format("numpy"),
        frame.assign(hint=[pandas.NA, *[numpy.array([1, 2])] * 3]).set_index("prompt"),
    ]
    first, *others = [stored_tasks(collect(data=form, reward="length")["run"]) for form in forms]
    assert len(first) == 4 and '"003"' in str(first) and others == [first] * 3


def test_a_data_sets_splits_are_kept():
    splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "test": datasets.Dataset.from_list(ROWS[3:])}
    assert collect(data=datasets.DatasetDict(splits), reward=size, split="test")["episodes"] == 1


def test_stored_rows_move_with_the_home_and_only_unused_ones_are_collected(home, monkeypatch):
    collect(data=ROWS, reward="length")
    with pytest.raises(UsageError):
        collect(data=ROWS[:2], reward="no_such_reward")
    monkeypatch.setenv("GRPOCTL_HOME", str(shutil.move(home, home.with_name("moved"))))
    assert [item["why"] for item in grpoctl.gc()["removed"]] == ["rows of no run"]
    assert grpoctl.evaluate("run1", policy="noop")["episodes"] == 4


def test_lambdas_closures_partials_and_instances_are_rewards():
    def times(factor):
        return lambda completions, **_: [factor * len(text) for text in completions]

    def plus(completion, extra):
        return len(completion) + extra

    class Digits:
        def __call__(self, completion, answer):
            return int(answer)

    async def later(completion):
        return 1

    rewards = [times(2), (times(3), 0.5), functools.partial(plus, extra=1), Digits(), later, "length"]
    result = collect(data=ROWS, reward=rewards)
    assert result["parts"] == {"lambda": 12, "lambda_2": 18, "plus": 7, "Digits": 1.5, "later": 1, "length": 1}
    assert result["mean_reward"] == 12 + 9 + 7 + 1.5 + 1 + 1
    assert collect(data=ROWS, reward={"mine": times(1)})["parts"] == {"mine": 6}


def test_an_object_keeps_its_time_limit():
    def stuck(completion):
        return time.sleep(600) if "0" in completion else 1

    result = collect({"reward.timeout": 0.5, "rollout.retries": 0}, data=ROWS, reward=stuck)
    assert (result["errors"], result["scored"]) == (1, 3)


def test_a_reward_that_cannot_be_copied_is_refused_with_a_cure_that_works():
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"functools\.cache"):
        collect(data=ROWS, reward=lambda completion: lock.locked())
    made = functools.cache(lambda: threading.Lock())
    assert collect(data=ROWS, reward=lambda completion: not made().locked())["mean_reward"] == 1


class Counter:
    def __init__(self, worth=1):
        self.worth, self.replies = worth, []

    def reset(self, task):
        return [Message("user", "Go")]

    def step(self, reply):
        self.replies.append(reply)
        return Step(reward=self.worth * len(self.replies), done=True)


@pytest.mark.parametrize(
    ("env", "reward"),
    [(Counter, 1), (Counter(2), 2), (lambda: Counter(3), 3), (type("Sub", (Counter, Env), {})(4), 4)],
    ids=["class", "instance", "factory", "an Env's instance"],
)
def test_each_episode_gets_an_environment_of_its_own(env, reward):
    assert collect(env=env, seeds=[0, 1, 2])["mean_reward"] == reward


def test_code_is_found_by_its_module(write, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("my_package").mkdir()
    write("my_package/__init__.py", "")
    write(
        "my_package/parts.py", f"from grpoctl import *\n{inspect.getsource(Counter)}{inspect.getsource(size)}say = str"
    )
    names = {"env": "my_package.parts:Counter", "policy": "my_package.parts:say", "reward": "my_package.parts:size@0"}
    result = collect(**names, seeds=[0])
    assert result["mean_reward"] == 1 and result["parts"] == {"size": len(str([Message("user", "Go").to_dict()]))}
    for spec, message in {"my_package.parts:sise": "Did you mean 'size'", "my_package.no:f": "no module"}.items():
        with pytest.raises(UsageError, match=message):
            collect(data=ROWS, reward=spec)


def interrupted(**keywords):
    def stop(event):
        if event.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collect(**keywords, policy="noop", max_concurrency=1, on_progress=stop)


def test_resume_takes_the_functions_again_and_knows_another(cli):
    def worth(value):
        return lambda completion: value

    interrupted(data=ROWS, reward=[(worth(2), 3), "length"])
    assert "grpoctl.resume(RUN, reward=...)" in cli("resume", "run1", status=2).stderr
    with pytest.raises(UsageError, match="the code of the reward lambda changed"):
        grpoctl.resume("run1", reward=worth(5))
    for other in ({"reward": [(worth(2), 4)]}, {"reward": [worth(2), size]}, {"reward": worth(2), "data": ROWS[:2]}):
        with pytest.raises(UsageError, match="cannot change"):
            grpoctl.resume("run1", **other)
    result = grpoctl.resume("run1", reward=worth(2), data=ROWS)
    assert (result["episodes"], result["mean_reward"]) == (4, 6)
    assert grpoctl.rescore("run1", reward=worth(7))["mean_reward"] == 7
    with pytest.raises(UsageError, match="reward"):
        grpoctl.compare("run1", collect(data=ROWS, reward=[(worth(5), 3), "length"], policy="noop")["run"])


def test_a_changed_global_variable_warns_at_a_resume(caplog):
    cell = {"__name__": "__main__", "WORTH": 1}
    exec("def score(completion): return WORTH", cell)
    interrupted(data=ROWS, reward=cell["score"])
    cell["WORTH"] = 2
    grpoctl.resume("run1", reward=cell["score"])
    assert "the global variables of the reward score changed" in caplog.text


def test_progress_and_messages_are_shown_unless_the_caller_takes_them(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grpoctl"), "propagate", False)
    collect(seeds=[0])
    assert re.search(r"using extract.*Run run1", capsys.readouterr().err, re.DOTALL)
    monkeypatch.setattr(logging.getLogger("grpoctl"), "handlers", [logging.NullHandler()])
    collect(seeds=[0], on_progress=lambda _: None)
    assert capsys.readouterr().err == ""
