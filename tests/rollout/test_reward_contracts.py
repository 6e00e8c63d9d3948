"""Rewards that were written for TRL or for verl."""

import json
from dataclasses import replace
from importlib.resources import files

import pytest
from reward_rig import group, load_rewards, rewards  # noqa: F401
from tiny import IM_END, tokenizer
from trl.chat_template_utils import add_response_schema, parse_response

import grpoctl
from grpoctl import Env, Message, Step, Task, UsageError
from grpoctl.core.episode import Episode
from grpoctl.core.settings import RolloutSettings
from grpoctl.rollout.chat import Chat
from grpoctl.rollout.play import Play
from grpoctl.rollout.players import Model, ModelPlayer
from grpoctl.rollout.samplers.sampler import Decoding

CALL = '<tool_call>\n{"name": "add", "arguments": {"terms": "two, three"}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=terms>\ntwo, three\n</parameter>\n</function>\n</tool_call>"
SHAPE = {"type": "object", "properties": {"terms": {"type": "string"}}}
SEE = "def f(completions, log_extra):\n  log_extra('seen', completions)\n  return [0]"
VERL_ROW = {"data_source": "gsm", "reward_model": {"ground_truth": "7"}, "answer": "worked", "extra_info": {"i": 3}}


class Adder(Env):
    tools = ({"type": "function", "function": {"name": "add", "description": "Sum.", "parameters": SHAPE}},)

    def reset(self, task):
        return [Message("user", "2 + 3?")]

    def step(self, reply):
        results = [Message("tool", "5") for _ in reply.extra["tool_calls"]]
        return Step(results, done=not results)


@pytest.mark.parametrize(
    ("template", "replies"),
    [("qwen2_5", [f"{CALL}\n{CALL}", "5"]), ("qwen3_5_think", [f"Add.</think>{XML}\n{XML}", "So.</think>5"])],
)
def test_tool_calls_are_those_that_trl_parses(load, template, replies):
    words = tokenizer((files("trl") / f"chat_templates/{template}.jinja").read_text())
    chat, left = Chat(words, frozenset([IM_END]), 10_000), list(replies)

    def sample(request):
        request.ids.extend([*words.encode(left.pop(0)), IM_END])

    player = ModelPlayer(Model(chat, None, Decoding(stop_ids=chat.stop_ids), 1000), 0, sample)
    episode = Play(Episode(Task("t")), RolloutSettings()).run(Adder, lambda _: player)
    turn = episode.turns[0]
    calls = parse_response(add_response_schema(words), list(turn.reply_ids), prefix=list(turn.prompt_ids))["tool_calls"]
    assert len(calls) == 2
    assert load(SEE).grade([episode], 0)[0].info["seen"] == [
        {"role": "assistant", "content": replies[0], "tool_calls": calls},
        *[{"role": "tool", "name": "add", "content": "5"}] * 2,
        {"role": "assistant", "content": replies[1]},
    ]


def test_a_scripts_calls_count_but_not_broken_ones_or_thoughts(load):
    functions = load("def f(completions): return [len(c[0].get('tool_calls', ())) for c in completions]")
    replies = [CALL, "<tool_call>{</tool_call>", f"<think>{CALL}</think>", "5"]
    assert rewards(functions.grade(group(*replies, task=Task("chat")), 0)) == [1, 0, 0, 0]


def test_verls_function_reads_verls_rows(load):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=0.5, **rest):
            right = solution_str == ground_truth
            return {"score": score * right, "acc": right, "pred": solution_str, "seen": [data_source, extra_info, rest]}
    """
    functions, task = load(code, "r.py:compute_score@2"), Task("t", VERL_ROW | {"score": 99})
    functions.check([task])
    right, wrong = functions.grade(group("7", "8", task=task), 0)
    assert (right.reward, right.parts) == (1, {"compute_score": 0.5, "acc": 1})
    assert (wrong.reward, wrong.parts) == (0, {"compute_score": 0, "acc": 0})
    assert wrong.info == {"pred": "8", "seen": ["gsm", {"i": 3}, {}]}


def test_verls_batch_function_gets_all_that_follows_the_prompt(load):
    code = """
        def f(data_sources, solution_strs, ground_truths, extra_infos):
            return [{"score": 1, "seen": row} for row in zip(data_sources, solution_strs, ground_truths, extra_infos)]
    """
    functions, task = load(code), Task("t", VERL_ROW)
    functions.check([task])
    short, long = group("a", "b", task=task)
    long = replace(long, messages=(*long.messages, Message("tool", "5"), Message("assistant", "c")))
    seen = [episode.info["seen"] for episode in functions.grade([short, long], 0)]
    assert seen == [["gsm", "a", "7", {"i": 3}], ["gsm", "b\n5\nc", "7", {"i": 3}]]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"answer": 0}, []),
        ({"ground_truth": 0}, []),
        ({"reward_model": {"ground_truth": 0}}, []),
        ({"reward_model": {"ground_truth": 1}, "mine": 0}, ["--answer", "mine"]),
    ],
)
def test_verls_function_finds_the_reference_in_other_files(cli, write, row, options):
    write(
        "r.py",
        "def f(data_source, solution_str, ground_truth, extra_info): return ground_truth == len(extra_info)",
    )
    write("rows.jsonl", json.dumps({"prompt": "?"} | row))
    result = cli("collect", "--data", "rows.jsonl", "--policy", "noop", "--reward", "r.py:f", *options)
    assert "no column `data_source`" in result.stderr
    assert grpoctl.runs()[0]["mean_reward"] == 1


def test_verls_function_without_any_reference_is_refused(load):
    with pytest.raises(UsageError, match="--answer COLUMN"):
        load("def f(solution_str, ground_truth): ...").check([Task("t", {"prompt": "?"})])


def test_a_dict_needs_a_score_and_no_part_hides_another(load):
    code = """
        import numpy
        def f(completion): return eval(completion)
        def g(completion): return {"score": 2, "acc": 0.25}
    """
    replies = [
        "{'score': numpy.float32(1), 'acc': 1, 'g': 3, 'env': 4}",
        "{'score': None, 'x': numpy.nan}",
        "{'acc': 1}",
        "{'score': '1'}",
    ]
    full, none, lacking, text = load(code, "r.py:f", "r.py:g").grade(group(*replies, parts={"env": 9}), 0)
    assert full.parts == {"f": 1, "g": 2, "env": 9, "f.acc": 1, "g.acc": 0.25, "f.g": 3, "f.env": 4}
    assert rewards([full, none, lacking, text]) == [3, 2, None, None]
    assert none.info == {"x": "NaN"}
    assert "without 'score'" in lacking.error
    assert "not a finite number" in text.error


def test_epoch_counts_finished_steps_in_training_and_in_its_rescore(cli, write, tiny_model):
    write("r.py", "def f(completions, trainer_state): return [{'score': 0, 'epoch': trainer_state.epoch}] * 2")
    sizes = ["--steps", 3, "--groups-per-step", 2, "--num-generations", 2, "--max-new-tokens", 1, "--holdout", 0]
    tasks = write("tasks.txt", "a\nb\nc\nd\ne")
    cli("train", "--name", "run", "--model", tiny_model, "--data", tasks, "--reward", "r.py:f", *sizes)
    cli("rescore", "run", "--reward", "r.py:f@2")
    query = "SELECT DISTINCT run, step, parts ->> 'epoch' AS epoch FROM episodes ORDER BY run, step"
    assert [row["epoch"] for row in cli.json("sql", query)] == [0, 0.4, 0.8] * 2
