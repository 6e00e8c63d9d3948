import csv
import datetime
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpoctl import UsageError, read_rows
from grpoctl.inputs.data.table_rows import table_rows

ROWS = [{"prompt": 'Café, "olé"; two\nlines', "answer": "007"}, {"prompt": "€5?", "answer": "7"}]
CSV = 'prompt,answer\n"Café, ""olé""; two\nlines",007\n€5?,7\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(name)

    return read


def data(rows):
    return [row.data for row in rows]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)], ids=["csv", "jsonl"])
def test_encodings_and_line_endings_change_nothing(read, name, text, ending, encoding):
    assert data(read(name, text.replace("\n", ending).encode(encoding))) == ROWS


def test_text_that_is_not_utf_8_is_shown_as_it_was_read(read):
    with pytest.warns(UserWarning, match="Windows-1252. If 'CafÃ©' is garbled"):
        read("a.txt", "Café\n".encode() + b"\xe9")


@pytest.mark.filterwarnings("ignore:.*only its rows are read")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt;answer\n"Café, ""olé""; two\nlines";007\n€5?;7\n'),
        ("a.csv", 'sep=\t\nprompt\tanswer\n"Café, ""olé""; two\nlines"\t007\n€5?\t7'),
        ("a.CSV", 'My "best" prompts, May,\n,\n\n' + CSV + "\n,\n"),
        ("a.csv", ' prompt , answer,\n"Café, ""olé""; two\nlines", 007,\n\n€5? , 7,\n'),
        ("a.csv", CSV.replace("€5", "\ufeffprompt,answer\n€5")),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n \n")),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.txt", JSONL),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    ],
)
def test_layouts_change_nothing(read, name, content):
    assert data(read(name, content)) == ROWS


def test_rows_know_the_line_on_which_they_start(read):
    assert [row.source for row in read("a.csv", "Title\n" + CSV)] == ["a.csv:3", "a.csv:5"]
    assert [row.source for row in read("a.json", json.dumps(ROWS, indent=1))] == ["a.json:2", "a.json:6"]
    assert [(row.data, row.source) for row in read("a.txt", "\none, two\n")] == [({"prompt": "one, two"}, "a.txt:2")]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "a\u2028b"), ("a.jsonl", '{"prompt": "a\u2028b"}'), ("a.csv", "prompt\na\u2028b")]
)
def test_a_unicode_line_separator_ends_no_row(read, name, text):
    assert data(read(name, text)) == [{"prompt": "a\u2028b"}]


def test_json_values_keep_their_types(read):
    rows = read("a.jsonl", '{"a": 7}\n{"a": "007", "b": NaN}')
    assert data(rows) == [{"a": 7}, {"a": "007", "b": None}]


def test_tables_without_quoting_or_without_a_prompt_column_are_read(read):
    assert data(read("a.csv", "prompt\nOne, two; three")) == [{"prompt": "One, two; three"}]
    assert data(read("a.tsv", 'prompt\tanswer\n"Hi" means?\t')) == [{"prompt": '"Hi" means?', "answer": None}]
    assert data(read("b.csv", "Export\nrepo;commit\na, b;1")) == [{"repo": "a, b", "commit": "1"}]


CELL = st.text("ab ,;\t\"'\né", min_size=1).map(lambda text: f"x{text}x")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_is_read_back(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for _, row in table_rows(text.getvalue(), "a.csv")] == rows


def test_parquet_rows_become_json(tmp_path):
    table = pyarrow.table({"prompt": ["a"], "day": [datetime.date(2020, 1, 2)], "ids": [[1, 2]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert data(read_rows(str(tmp_path / "a.parquet"))) == [{"prompt": "a", "day": "2020-01-02", "ids": [1, 2]}]


def test_a_data_sets_splits_become_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (tmp_path / "set" / f"{split}.jsonl").write_text(json.dumps({"prompt": split.upper()}))
    assert data(read_rows(str(tmp_path / "set"))) == [
        {"prompt": "TRAIN", "split": "train"},
        {"prompt": "TEST", "split": "test"},
    ]


def test_a_hub_name_may_pick_a_configuration_and_split(monkeypatch):
    def load(name, config, split):
        return datasets.Dataset.from_list([{"asked": [name, config, split]}])

    monkeypatch.setattr("datasets.load_dataset", load)
    assert data(read_rows("owner/set:main@test")) == [{"asked": ["owner/set", "main", "test"]}]


def test_a_file_is_parsed_again_only_when_it_changes(read):
    first = read("a.txt", "one")
    assert read_rows("a.txt")[0] is first[0]
    assert data(read("a.txt", "three")) == [{"prompt": "three"}]


REFUSED = [
    ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}', r"a\.jsonl:2: broken JSON"),
    ("a.json", '[\n{"a": 1}\n{"a": 2}]', r"a\.json:3: broken JSON"),
    ("a.json", '[{"a": 1},', "broken JSON"),
    ("a.jsonl", '{"a": 1}\n7', r"a\.jsonl:2: a row must be an object"),
    ("a.jsonl", '{"a": "\\ud83d"}', r"a\.jsonl:1: .*surrogate"),
    ("a.jsonl", '{"a": ' + "9" * 5000 + "}", "too many digits"),
    ("a.jsonl", '{"a": ' + "[" * 64 + "]" * 64 + "}", r"a\.jsonl:1: .*over 64 levels"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "over 64 levels"),
    ("a.csv", 'prompt,answer\na,1\n"open,2\nb,3', r"a\.csv:3: broken row"),
    ("a.csv", "prompt,answer\na, b,1", r"a\.csv:2: 3 cells under a header of 2"),
    ("a.csv", "prompt,a,a\n1,2,3", "two columns are named 'a'"),
    ("a.csv", "prompt,answer\n", "no rows"),
    ("a.jsonl", "", "no rows"),
    ("a.txt", b"one\n\x81\x8d\xe9", "bytes that are not text"),
    ("a.txt", "one\ntwo\0", r"a\.txt has NUL"),
    ("a.xlsx", b"PK\x03\x04", "Save the sheet as CSV"),
    ("a.parquet", b"PAR1 cut", "not a whole Parquet file"),
    ("a.jsonl.gz", gzip.compress(b"{}")[:-4], "Cannot read"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_broken_file_is_refused_with_the_line_and_cause(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "a\n%s"), ("a.jsonl", '"a"\n"%s"'), ("a.csv", "prompt\n%s")])
def test_a_row_past_the_limit_is_refused(read, name, form):
    with pytest.raises(UsageError, match=r":2: .*32,?000,?000"):
        read(name, form % ("x" * 32_000_001))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UsageError, match=r"Cannot read data/none\.jsonl: No such file"):
        read_rows("data/none.jsonl")
