import sys

import pytest
from grpoctl.rewards.rule import holds_within
from hypothesis import given, settings
from hypothesis import strategies as st

from grpoctl import Context, Message, Task, UsageError
from grpoctl.core.episode import Episode
from grpoctl.core.settings import RewardSettings
from grpoctl.inputs.code.plugins import find_reward
from grpoctl.rollout.grading.functions import RewardFunctions

NAMES = [
    "exact_match",
    "numeric",
    "math",
    "choice",
    "regex",
    "json_schema",
    "think_format",
    "tool_call",
    "length",
    "repetition",
    "combined",
]
ARGS = {"regex": {"pattern": "a"}, "choice": {"column": "letter"}}
RULES = {name: find_reward(name) for name in NAMES}
PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}
CALL = '<tool_call>{"name": "f", "arguments": {"age": 1}}</tool_call>'
THOUGHT = "<think>Let me see</think>\n<answer>4</answer>"


def score(name, text, row=None, **options):
    columns = {key: [value] for key, value in (row or {}).items()}
    return RULES[name](**options)(completions=[text], completion_ids=[[1, 2, 3]], **columns)[0]


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        (
            "exact_match",
            "007",
            [" 007\n", "<think>7?</think>007", r"So \boxed{007}", "The answer is 007."],
            ["7", "007 or 8", "", "<think>007", "<answer>1</answer><answer>007</answer>"],
        ),
        ("exact_match", 7, ["7", "<answer>7</answer>"], ["7.0", "77", "<answer>7"]),
        ("exact_match", ["Paris", "Lutèce"], ["Paris", "Lute\u0300ce"], ["paris", "Paris Lutèce"]),
        ("exact_match", {"a": 1, "b": 2}, ['{"b": 2, "a": 1}'], ['{"a": true, "b": 2}', "{"]),
        (
            "numeric",
            "6 * 7 = 42\n#### 42",
            [
                "42",
                "$42.00",
                "6 x 7 = 42",
                "She had 40. Now she has 42 apples.",
                "1, 2\n**Answer:** 42",
                "84/2",
                "4.2e1",
            ],
            ["-42", "420", "1.42", "42 41", "40 41 42", "41\n42", "It is 41 or 42", r"\boxed{41} \boxed{42}", "42/0"],
        ),
        ("numeric", -1234.5, ["-1,234.5", "\u22121234.50", "-$1,234.50", r"\boxed{-\frac{2469}{2}}"], ["1234.5"]),
        ("numeric", 10**20, ["1" + "0" * 20], ["1" + "0" * 19 + "1"]),
        (
            "math",
            r"\frac{1}{2}",
            ["0.5", r"So \boxed{\frac{2}{4}}.", "The answer is $1/2$.", r"Answer: \(0.5\)"],
            ["2", r"\boxed{1} or \boxed{1/2}", "1, 2, 0.5"],
        ),
        ("math", r"\log_2 8", ["3"], ["28"]),
        ("math", "(x+1)^2", [r"\boxed{x^2+2x+1}"], [r"\boxed{x^2+1}"]),
        (
            "math",
            42,
            ["42", r"\boxed{x = 42}"],
            ["40 41 42", "40 2", "41 or 42", "$41$ $42$", r"41} \boxed{42", "", "41\n42"],
        ),
    ],
)
def test_only_the_one_right_answer_is_paid(name, reference, right, wrong):
    scores = {text: score(name, text, {"answer": reference}) for text in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        (
            "json_schema",
            ['{"a": 1}', '```json\n{"a": 1}\n```', '<think>x</think>{"a": 1}'],
            ["{}", "1", '{"a": NaN}', '{"a": 1, "a": 2}', 'Here: {"a": 1}'],
        ),
        ("think_format", [THOUGHT], ["<think> </think><answer>4</answer>", THOUGHT * 2, THOUGHT + "x", "x" + THOUGHT]),
        (
            "tool_call",
            [CALL, "I will look. " + CALL],
            [CALL * 2, CALL[:-1], f"<think>{CALL}</think>", '<tool_call>{"name": "f"}</tool_call>'],
        ),
    ],
)
def test_only_a_well_formed_reply_is_paid(name, right, wrong):
    assert {text: score(name, text) for text in right + wrong} == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("name", "text", "options", "without", "with_them"),
    [
        ("exact_match", "x", {"column": "other"}, 0, 1),
        ("exact_match", "X", {"column": "other", "ignore_case": True}, 0, 1),
        ("exact_match", "Answer: 100", {"extract": False}, 1, 0),
        ("numeric", "100.01", {"abs_tol": 0.01}, 0, 1),
        ("numeric", "105", {"rel_tol": 0.05}, 0, 1),
        ("json_schema", '{"age": "1"}', {"schema": PERSON}, 1, 0),
        ("json_schema", "[]", {"schema": '{"type": "array"}'}, 0, 1),
        ("json_schema", '```{"a": 1}```', {"allow_fence": False}, 1, 0),
        ("think_format", "<think>a</think>b", {"answer_tags": False}, 0, 1),
        ("think_format", "a</think><answer>b</answer>", {"prefilled": True}, 0, 1),
        ("tool_call", CALL * 2, {"max_calls": 2}, 0, 1),
        ("length", "abcde", {"max_length": 4}, 1, 0.75),
        ("length", "a" + " " * 9, {"min_length": 10}, 1, 0.1),
        ("length", "one two", {"min_length": 4, "unit": "words"}, 1, 0.5),
        ("length", "one two", {"max_length": 2, "unit": "tokens"}, 1, 0.5),
        ("repetition", "a b a b", {"ngram_size": 1}, 1, 0.5),
        ("combined", "plain", {"think_format": 1.5}, 0.5, 0.25),
        ("combined", CALL, {"tool_call": 1}, 0.5, 0.75),
        ("combined", '{"a": 1}', {"json_schema": 1, "length": 0, "repetition": 0.5}, 0.5, 0.75),
    ],
)
def test_each_option_changes_the_score(name, text, options, without, with_them):
    row = {"answer": "100", "other": "x"}
    assert (score(name, text, row), score(name, text, row, **options)) == (without, with_them)


def test_regex_searches_unless_told_to_match_the_whole_reply():
    assert [score("regex", text, pattern="b+") for text in ("abb", "B")] == [1, 0]
    assert [score("regex", text, pattern="b+", mode="fullmatch", ignore_case=True) for text in ("abb", "B")] == [0, 1]


def test_schemas_can_come_from_columns():
    assert [score("json_schema", text, {"schema": PERSON}) for text in ('{"age": 1}', '{"a": 1}')] == [1, 0]
    row = {"tools": [{"type": "function", "function": {"name": "f", "parameters": PERSON}}]}
    calls = (CALL, CALL.replace('"f"', '"g"'), CALL.replace("1", "1.5"))
    assert [score("tool_call", call, row) for call in calls] == [1, 0, 0]


def test_loops_and_silence_earn_little():
    assert score("repetition", "go " * 12) == 0.1
    assert score("repetition", "ab" * 200) < 0.01
    assert [score(name, " \n") for name in ("length", "repetition", "combined")] == [0, 0, 0]


def test_a_missing_reference_does_not_apply_and_a_bad_one_is_not_the_policys_fault():
    assert score("numeric", "1", {"answer": None}) is None
    with pytest.raises(ValueError, match="not one number"):
        score("numeric", "1", {"answer": "Paris"})


def test_a_reply_that_is_slow_to_check_scores_0():
    assert score("regex", "a" * 99 + "b", pattern="(a+)+$") == 0
    assert score("json_schema", '"' + "a" * 99 + 'b"', schema={"pattern": "(a+)+$"}) == 0
    for bomb in ("9^{9^{9^{9}}}", "(10^{9})!", "(" * 400 + "1" + ")" * 400):
        assert score("math", rf"\boxed{{{bomb}}}", {"answer": "2"}, seconds=0.3) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="The cap reads /proc.")
def test_a_check_that_asks_for_a_gigabyte_fails_and_the_cap_is_lifted():
    assert not holds_within(60, lambda: bytes(1 << 30))
    assert len(bytes(1 << 30)) == 1 << 30


@pytest.mark.parametrize(
    "piece", ["[", "9", "1,", " ", "\\boxed{", "<answer>", "<tool_call>", "answer*", "1e999999999 ", "#", "\n", "A "]
)
def test_a_huge_reply_is_scored(piece):
    for name in NAMES:
        assert 0 <= score(name, piece * 20_000, {"answer": "2", "letter": "B"}, **ARGS.get(name, {})) <= 1


PIECES = [*'{}[]"\\$:,.-/=e09²٣ \n\0\ud800', "<think>", "</think>", "<answer>", "</answer>", "\\boxed{", "```", CALL]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_reply_makes_a_rule_raise(text):
    for name in NAMES:
        assert 0 <= score(name, text, {"answer": "2", "letter": "B"}, **ARGS.get(name, {})) <= 1


def test_all_rules_grade_a_chat_in_the_worker(tmp_path):
    task = Task("t", {"Answer": 4, "letter": "B"})
    messages = (Message("user", "2+2?"), Message("assistant", THOUGHT), Message("user", "Thanks"))
    with RewardFunctions(RewardSettings(functions=NAMES, args=ARGS), Context("o", tmp_path)) as functions:
        functions.check([task])
        (episode,) = functions.grade([Episode(task, messages=messages, prompt_messages=1)], 0)
        with pytest.raises(UsageError, match="exact_match needs 'answer'"):
            functions.check([Task("u", {"solution": 4})])
    assert episode.parts == dict.fromkeys(NAMES, 1) | {"json_schema": 0, "tool_call": 0, "choice": 0}


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("regex", {}, r"needs --reward-arg regex\.pattern"),
        ("regex", {"pattern": "("}, "no regular expression"),
        ("length", {"max_length": "many"}, "max_length: .*integer"),
        ("json_schema", {"schema": {"type": "thing"}}, "not a JSON Schema"),
    ],
)
def test_a_bad_option_is_refused_up_front(tmp_path, name, args, message):
    with pytest.raises(UsageError, match=message):
        RewardFunctions(RewardSettings(functions=[name], args={name: args}), Context("o", tmp_path))
