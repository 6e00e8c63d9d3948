import json
from pathlib import Path

import datasets
import pandas
import pytest

from grpoctl import Message, UsageError, prompt_of, read_tasks
from grpoctl.core.settings import DataSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out of the prompt|skipped as a title)")

ASK = [{"role": "user", "content": "Six sevens?"}]
CHAT = [*ASK, {"role": "assistant", "content": "42"}]
TURNS = [{"from": "human", "value": "Six sevens?"}, {"from": "gpt", "value": "42"}]
TOOL = {"type": "function", "function": {"name": "times", "parameters": {"type": "object"}}}
SAVERS = {
    "a.jsonl": lambda rows, name: pandas.DataFrame(rows).to_json(name, orient="records", lines=True),
    "a.csv": lambda rows, name: pandas.DataFrame(rows).to_csv(name),
    "a.txt": lambda rows, name: pandas.DataFrame(rows).to_csv(name, sep="\t", index=False, encoding="utf-16"),
    "a.parquet": lambda rows, name: pandas.DataFrame(rows).to_parquet(name),
    "a.json": lambda rows, name: pandas.DataFrame(rows).to_json(name),
    "numpy.csv": lambda rows, name: datasets.Dataset.from_list(rows).to_csv(name),
    "folder": lambda rows, name: datasets.Dataset.from_list(rows).save_to_disk(name),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*rows, name="a.jsonl", **options):
        Path(name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return read_tasks(str(tmp_path / name), DataSettings(**options))

    return read


def shown(task):
    return "\n".join(message.content for message in prompt_of(task))


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Multiply.", "input": "6 7", "output": "42", "text": "Multiply. 6 7 42"}, "Multiply.\n\n6 7"),
        ({"instruction": "Six sevens?", "input": "", "output": "42"}, "Six sevens?"),
        ({"Problem": "Six sevens?", "Solution": "42"}, "Six sevens?"),
        ({"problem": "Six sevens?", "solution": "So, 42.", "answer": "42"}, "Six sevens?"),
        ({"system_prompt": "", "question": "Six sevens?", "response": "42"}, "Six sevens?"),
        ({"messages": CHAT}, "Six sevens?"),
        ({"conversations": TURNS}, "Six sevens?"),
        ({"prompt": ASK, "reward_model": {"style": "rule", "ground_truth": "42"}}, "Six sevens?"),
    ],
)
def test_a_known_layout_needs_no_option_however_it_was_saved(tmp_path, name, row, prompt):
    SAVERS[name]([row], str(tmp_path / name))
    (task,) = read_tasks(str(tmp_path / name))
    assert (prompt_of(task), task.data["answer"]) == ([Message("user", prompt)], "42")


@pytest.mark.parametrize("name", SAVERS)
def test_system_tools_and_template_arguments_ride_on_the_prompt(tmp_path, name):
    extra = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}}
    SAVERS[name]([{"prompt": "Six sevens?", "system": "Be brief.", **extra}], str(tmp_path / name))
    (task,) = read_tasks(str(tmp_path / name))
    assert prompt_of(task) == [Message("system", "Be brief.", extra), Message("user", "Six sevens?")]


def test_a_saved_dictionary_of_splits_keeps_them(tmp_path):
    parts = {split: datasets.Dataset.from_list([{"prompt": split.upper()}]) for split in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    assert {task.data["split"]: shown(task) for task in read_tasks(str(tmp_path / "set"))} == {
        "train": "TRAIN",
        "test": "TEST",
    }


@pytest.mark.parametrize(
    ("option", "prompt"),
    [
        ("Query", "Why?"),
        ("meta.hints.1", "b"),
        (r"{query}\n{meta.n}", "Why?\n3"),
        (r"{query} Use \boxed{}, \frac{a}{b}, x^{n} and \neq.", r"Why? Use \boxed{}, \frac{a}{b}, x^{n} and \neq."),
        ('{query} Reply {"a": 1} or {{word}}.', 'Why? Reply {"a": 1} or {word}.'),
        (r"{query}\na) \nu\ne) \ne 1\nnote", "Why?\na) \\nu\ne) \\ne 1\nnote"),
        (r"{query}\n{choices}", "Why?\nA. yes\nB. no"),
    ],
)
def test_a_prompt_is_a_column_a_dotted_name_or_a_template(read, option, prompt):
    row = {"query": "Why?", "meta": {"n": 3, "hints": ["a", "b"]}, "choices": ["yes", "no"], "answer": "old"}
    (task,) = read(row, prompt=option, answer="meta.n")
    assert (shown(task), task.data["answer"], task.data["original_answer"]) == (prompt, 3, "old")


@pytest.mark.parametrize("other", ["context", "text", "passage"])
def test_two_readings_are_refused_with_an_option_that_works(read, other):
    row = {other: "Bo has 3 figs.", "question": "How many?"}
    with pytest.raises(UsageError, match="--prompt '") as refusal:
        read(row)
    assert shown(*read(row, prompt=str(refusal.value).split("'")[1])) == "Bo has 3 figs.\n\nHow many?"
    assert shown(*read(row | {"question": "Bo has 3 figs. How many?"})) == "Bo has 3 figs. How many?"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"query": "a"}, {}, r"no prompt among its columns \(query\).*--prompt"),
        ({"query": "a"}, {"prompt": "querry"}, "Did you mean 'query'"),
        ({"query": "a"}, {"prompt": "{query} {hint}"}, "Unknown column 'hint'"),
        ({"query": "a"}, {"prompt": "Solve this"}, "Text needs a place"),
        ({"prompt": "a", "meta": {"n": 1}}, {"answer": "meta.m"}, "no row .* has anything in 'meta.m'"),
        ({"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}, {}, ":1: .*template's markup"),
        ({"prompt": "<s>[INST] Hi [/INST]"}, {}, "template's markup"),
        ({"prompt": CHAT}, {}, "data.continue_final_message=true"),
    ],
)
def test_what_would_be_misread_is_refused(read, row, options, message):
    with pytest.raises(UsageError, match=message):
        read(row, **options)


def test_text_that_only_mentions_markup_or_looks_like_a_list_is_text(read):
    texts = ["What does <|im_end|> mean?", "[1, 2] + [3]?", '[{"a": 1}]']
    assert list(map(shown, read(*({"prompt": text} for text in texts)))) == texts


def test_a_final_assistant_message_can_be_continued(read):
    (task,) = read({"prompt": CHAT}, continue_final_message=True)
    assert prompt_of(task)[-1] == Message("assistant", "42", {"prefill": True})
    assert read({"prompt": task.data["prompt"]}, name="b.jsonl")[0].data == task.data


def test_a_tool_calls_arguments_are_an_object_however_they_were_written(read):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "times", "arguments": arguments}}
        return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "42"}]

    assert read({"prompt": chat('{"a": 6}')})[0].data["prompt"] == chat({"a": 6})


@pytest.mark.parametrize(
    "lines",
    [
        ["instruction,kind", "Name a fruit,food", "Name a poet,question"],
        ["Question,", "prompt,kind", "Name a fruit,text", "Name a poet,prompt"],
        [",instruction", "0,Name a fruit", "1,Name a poet"],
        ["# Exported today", "sep=,", "text", "Name a fruit", "Name a poet"],
    ],
)
def test_no_cell_makes_its_row_the_header(read, lines):
    assert list(map(shown, read(*lines, name="a.csv"))) == ["Name a fruit", "Name a poet"]


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.csv", ["Name a fruit,food", "Name a poet,text", "Name a town,place"], "needs a header"),
        ("a.csv", ["Name a poet,text", "Name a fruit,food"], "looks like a row"),
        ("a.csv", [",query,kind", "0,Name a fruit,prompt", "1,Name a poet,art"], r"columns \(query, kind\)"),
        ("a.tsv", ["prompt\tanswer", '"Go on: to be\tor not', 'A foot?\t12"'], "joins lines 2 to 3"),
        ("a.yaml", ["- prompt: Name a fruit"], "Save the rows as JSONL"),
        ("a.json", ['{"prompts": ["a", "b"], "answers": [1]}'], "differ in length"),
    ],
)
def test_a_file_whose_rows_are_in_doubt_is_refused(read, name, lines, message):
    with pytest.raises(UsageError, match=message):
        read(*lines, name=name)


def test_numpys_strings_are_not_joined(read):
    (task,) = read("question,options", """Why?,"['yes' 'a} {b'\n 'no']\"""", name="a.csv", prompt="{options}")
    assert shown(task) == "A. yes\nB. a} {b\nC. no"


def test_an_object_of_columns_is_a_table(read):
    tasks = read({"prompts": ["a", "b"], "answers": [1, 2]}, name="a.json")
    assert [task.data for task in tasks] == [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}]


@pytest.mark.parametrize(
    ("others", "prompt"),
    [
        ({"A": "cat", "B": "oak", "C": "tin"}, "A pet?\nA. cat\nB. oak\nC. tin"),
        ({"option_a": "cat", "option_b": "oak"}, "A pet?\nA. cat\nB. oak"),
        ({"Body": "Ann has a cat."}, "Ann has a cat.\n\nA pet?"),
    ],
)
def test_part_of_a_question_is_not_left_out_and_the_offered_template_shows_it(read, others, prompt):
    row = {"Question": "A pet?", **others, "Answer": "A"}
    with pytest.raises(UsageError, match="could be question alone") as refusal:
        read(row)
    assert shown(*read(row, prompt=str(refusal.value).split("'")[1])) == prompt


def test_a_system_prompt_column_is_the_system_message(read):
    (task,) = read({"system_prompt": "Be brief.", "question": "Why?", "a": 1, "b": 2})
    assert prompt_of(task) == [Message("system", "Be brief."), Message("user", "Why?")]


def test_a_place_with_a_format_is_refused(read):
    with pytest.raises(UsageError, match=r"Write \{question\}"):
        read({"body": "So.", "question": "Why?"}, prompt="{body} {question:s}")
