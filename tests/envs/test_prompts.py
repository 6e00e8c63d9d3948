import json
import os

import pytest

from grpoctl import Context, Message, UsageError
from grpoctl.core.settings import DataSettings
from grpoctl.inputs.code.plugins import find_env

SPLITS = ("train", "val", "test")


@pytest.fixture
def splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    versions = iter(range(1000))

    def save(name, rows):
        (tmp_path / name).write_text("\n".join(json.dumps(row) for row in rows))
        os.utime(name, (0, next(versions)))
        return name

    def splits(rows, training=True, eval_rows=None, **data):
        settings = DataSettings(path=save("my.jsonl", rows), eval_path=eval_rows and save("e.jsonl", eval_rows), **data)
        env = find_env("prompts")()
        env.context = Context("owner", tmp_path, training=training, data=settings)
        return {split: env.tasks(split) for split in SPLITS}

    return splits


def numbered(count):
    return [{"prompt": f"Question {number}"} for number in range(count)]


def prompts(splits):
    return {split: [task.data["prompt"] for task in tasks] for split, tasks in splits.items()}


def test_an_episode_is_one_reply_to_the_prompt(splits):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    text, messages = splits([{"prompt": "Hi", "answer": 7}, {"messages": chat}], training=False)["test"]
    env = find_env("prompts")()
    assert (text.data, text.source) == ({"prompt": "Hi", "answer": 7}, "my.jsonl:1")
    assert env.reset(text) == [Message("user", "Hi")]
    assert env.prompt(messages) == [Message("system", "Be brief"), Message("user", "Hi")]
    assert env.step(Message("assistant", "Hello")).done


def test_an_id_depends_on_content_alone(splits):
    def id_of(row):
        return splits([row], training=False)["test"][0].id

    clean = id_of({"prompt": "Hi", "answer": "7"})
    assert id_of({"Answer": "7", " Prompt ": "Hi", "note": "new"}) == id_of({"QUESTION": "Hi", "answer": 7}) == clean
    assert id_of({"prompt": "Hi", "answer": "007"}) != clean
    rows = [{"prompt": "Hi", "secret": 1}, {"prompt": "Hi", "secret": 2}]
    forward, backward = ([task.id for task in splits(order, training=False)["test"]] for order in (rows, rows[::-1]))
    assert forward == backward[::-1] != backward


def test_training_holds_out_a_tenth_twice_and_more_rows_move_none(splits):
    small, large = prompts(splits(numbered(1000))), prompts(splits(numbered(2000)[::-1]))
    assert sorted(p for split in SPLITS for p in small[split]) == sorted(row["prompt"] for row in numbered(1000))
    assert 70 < len(small["val"]) < 130 and 70 < len(small["test"]) < 130
    assert all(set(small[split]) <= set(large[split]) for split in SPLITS)


@pytest.mark.parametrize("holdout", [0.01, 0.1, 0.49])
def test_three_prompts_are_enough_for_three_splits(splits, holdout):
    for start in range(20):
        assert [len(tasks) for tasks in splits(numbered(30)[start : start + 3], holdout=holdout).values()] == [1, 1, 1]


def test_rows_that_share_a_prompt_share_a_split(splits):
    alike = [
        {"messages": [{"role": "user", "content": f"\uff31UESTION\xa0 {number}"}], "answer": 1} for number in range(50)
    ]
    with pytest.warns(UserWarning, match=r"repeat.*my\.jsonl:51.* and 47 more"):
        found = splits(numbered(50) * 2 + alike)
    assert len({task.id for tasks in found.values() for task in tasks}) == 150
    for tasks in found.values():
        numbers = [(int(task.source.split(":")[1]) - 1) % 50 for task in tasks]
        assert numbers and all(numbers.count(number) == 3 for number in numbers)


def test_other_commands_use_the_file_whole_and_holdout_0_holds_out_nothing(splits):
    assert [len(tasks) for tasks in splits(numbered(30), training=False).values()] == [30, 30, 30]
    assert [len(tasks) for tasks in splits(numbered(30), holdout=0).values()] == [30, 0, 0]


@pytest.mark.parametrize("training", [True, False])
def test_a_split_column_decides_but_cannot_leak(splits, training):
    rows = [{"prompt": p, "Split": s} for p, s in [("a", "train"), ("b", "Validation"), ("c", "test"), ("c", "train")]]
    with pytest.warns(UserWarning) as notices:
        assert prompts(splits(rows, training)) == {"train": ["a"], "val": ["b"], "test": ["c"]}
    assert any("Left out of train" in str(notice.message) for notice in notices)


@pytest.mark.filterwarnings("ignore:Left out of train")
def test_eval_data_is_val_and_is_never_trained_on(splits):
    with pytest.warns(UserWarning, match="no test tasks"):
        assert prompts(splits(["a", "b", "c"], eval_rows=["c", "d"])) == {
            "train": ["a", "b"],
            "val": ["c", "d"],
            "test": [],
        }
    with pytest.raises(UsageError, match="None is left to train on"):
        splits(["a"], eval_rows=["a"])


def test_a_closing_reply_becomes_the_answer_and_is_not_shown(splits):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Yo"}]
    with pytest.warns(UserWarning, match="left out of the prompt"):
        (task,) = splits([{"messages": json.dumps(chat)}], training=False)["test"]
    assert task.data == {"prompt": [{"role": "user", "content": "Hi"}], "answer": "Yo"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": None, "note": "a passage"}, "the prompt is empty"),
        ({"messages": []}, "the prompt is empty"),
        ({"query": "a"}, r"the prompt is empty \(in prompt"),
        ({"prompt": [7]}, "expected a string"),
        ({"prompt": [{"from": "robot", "value": "a"}]}, "a turn is from 'robot'"),
        ({"prompt": [{"role": "assistant", "content": "a"}]}, "the prompt is empty before the assistant"),
        ({"prompt": "a", "Prompt": "b"}, "two columns differ only"),
        ({"prompt": "a", "split": "tset"}, "the split is 'tset'"),
        ({"prompt": "a"}, "the split is missing"),
    ],
)
def test_a_bad_row_is_named_by_its_line(splits, row, message):
    with pytest.raises(UsageError, match=rf"my\.jsonl:2: {message}"):
        splits([{"prompt": "fine", "split": "train"}, row])
