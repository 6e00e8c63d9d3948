"""What `sft` and `dpo` learn from: which examples, which tokens, and what they refuse before any weights load."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
from warm_starts import PAIRS, ROWS, TWO_TURNS, save_rows

import grpoctl
from grpoctl.phases.training.warm_start_examples import examples
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home

WORDS = tiny.tokenizer()
END = "<|im_end|>"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def asked(text):
    return f"<|im_start|>user\n{text}{END}\n<|im_start|>assistant\n"


def marked(row):
    """The context as text, with each stretch that carries loss in square brackets."""
    ids, positions = row
    pieces = [f"[{WORDS.decode([id_])}]" if at in positions else WORDS.decode([id_]) for at, id_ in enumerate(ids)]
    return "".join(pieces).replace("][", "")


@pytest.fixture
def prepare(home, tiny_model, monkeypatch):
    """Runs a warm start up to where weights would load, and gives its examples and the tasks that it noted."""
    seen = SimpleNamespace()

    def stop(run_log, *rest):
        chosen = examples(run_log, *rest)
        seen.examples, seen.trained_on = chosen, run_log.run.provenance["trained_on"]
        seen.text = [[[marked(row) for row in side] for side in sides] for sides in chosen]
        raise InterruptedError

    def prepare(kind, source, settings=None):
        given = {"train.from_run": source} if isinstance(source, str) else {"warm_start.data": save_rows(source)}
        with pytest.raises(InterruptedError):
            getattr(grpoctl, kind)({"model.name": tiny_model, **given, **(settings or {})})
        return seen

    monkeypatch.setattr("grpoctl.phases.training.warm_start.examples", stop)
    return prepare


@pytest.fixture
def two_turns(write):
    return {"env.name": write("two.py", TWO_TURNS) + ":TwoTurns"}


def stored(run):
    with open_home() as home:
        return EpisodeStore(home, run).read()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Prompt": "Q", "Completion": "A"}, f"{asked('Q')}[A{END}]"),
        ({"prompt": "Q", "completion": 7}, f"{asked('Q')}[7{END}]"),
        ({"prompt": "Q", "completion": f"A{END}"}, f"{asked('Q')}[A{END}]"),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, f"{asked('Q')}[A{END}]"),
        ({"messages": json.dumps([user("Q"), assistant("A")])}, f"{asked('Q')}[A{END}]"),
        (
            {"messages": [user("Q"), assistant("A"), user("R"), assistant("B"), user("unanswered")]},
            f"{asked('Q')}[A{END}]\n{asked('R')}[B{END}]",
        ),
        ({"text": "A story"}, f"A[ story{END}]"),
    ],
)
def test_sft_formats(prepare, row, expected):
    assert prepare("sft", [row]).text == [[[expected]]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
    ],
)
def test_dpo_formats(prepare, row):
    assert prepare("dpo", [row]).text == [[[f"{asked('Q')}[A{END}]"], [f"{asked('Q')}[B{END}]"]]]


def test_two_plain_texts_have_their_common_start_as_the_prompt(prepare):
    rows = [{"chosen": "Sky is blue", "rejected": "Sky is red"}]
    assert prepare("dpo", rows).text == [[[f"Sky is [blue{END}]"], [f"Sky is [red{END}]"]]]


def test_observations_carry_no_loss_on_either_side_of_a_pair(prepare):
    sides = {side: [assistant(side), user(f"saw {side}"), assistant("done")] for side in ("chosen", "rejected")}
    expected = [[f"{asked('Q')}[{side}{END}]\n{asked(f'saw {side}')}[done{END}]"] for side in sides]
    assert prepare("dpo", [{"prompt": [user("Q")], **sides}]).text == [expected]


def test_an_end_of_turn_marker_inside_a_reply_stays_text(prepare):
    [[[(ids, positions)]]] = prepare("sft", [{"prompt": "Q", "completion": f"a{END}b"}]).examples
    assert [ids[at] for at in positions].index(tiny.IM_END) == len(positions) - 1 == len(f"a{END}b")


@pytest.mark.parametrize("restart", [False, True])
def test_a_scripts_episode_gets_the_tokens_of_a_model_that_said_the_same(prepare, two_turns, write, restart):
    from grpoctl.core.settings import RolloutSettings
    from grpoctl.inputs.code.plugins import find_env
    from grpoctl.rollout.chat import Chat
    from grpoctl.rollout.play import Play
    from grpoctl.rollout.players import Model, ModelPlayer
    from grpoctl.rollout.samplers.sampler import Decoding

    grpoctl.collect(two_turns | {"rollout.policy": "expert", "env.args.restart": restart, "rollout.max_tasks": 1})
    replies = iter(["hello", "bye"])

    def say(request):
        request.ids += WORDS.encode(next(replies) + END)

    stops = frozenset({tiny.IM_END})
    model = Model(Chat(WORDS, stops, 1000), None, Decoding(1.0, 1.0, 0, stops), 10)
    play = Play(replace(stored("run1")[0], messages=()), RolloutSettings())
    played = play.run(lambda: find_env(two_turns["env.name"])(restart), lambda _: ModelPlayer(model, 0, say))
    [[contexts]] = prepare("sft", "run1").examples  # The group's three episodes are one and the same.
    assert contexts == list(played.contexts()) and len(contexts) == 1 + restart
    assert WORDS.decode([ids[at] for ids, positions in contexts for at in positions]) == f"hello{END}bye{END}"


def test_a_models_episodes_keep_their_sampled_ids_best_against_worst(prepare, two_turns, tiny_model):
    grpoctl.collect(two_turns | {"model.name": tiny_model, "env.args.restart": True})
    groups = [sorted((e for e in stored("run1") if e.group == group), key=lambda e: e.reward) for group in range(3)]
    seen = prepare("dpo", "run1")
    assert seen.examples == [[list(group[-1].contexts()), list(group[0].contexts())] for group in groups]
    assert seen.trained_on == ["seed-0", "seed-1", "seed-2"]
    assert any(WORDS.encode(WORDS.decode(ids)) != ids for sides in seen.examples for ids, _ in sides[0])


def test_episodes_played_under_another_template_are_encoded_anew(prepare, two_turns, tiny_model, write):
    grpoctl.collect(two_turns | {"model.name": tiny_model})
    template = write("loud.jinja", tiny.CHATML.replace("m.role", "m.role | upper"))
    assert prepare("dpo", "run1", {"model.chat_template": template}).text[0][0][0].startswith("<|im_start|>USER")


SCORED = """
    import itertools
    from grpoctl import Env, Message, Step

    class Scored(Env):
        defaults = {"rollout.max_tasks": 3, "rollout.num_generations": 3, "rollout.max_concurrency": 1}

        def __init__(self, passing=None):
            self.passing = passing

        def reset(self, task):
            return [Message("user", str(task.seed))]

        def step(self, reply):
            reward = int(reply.content[0])
            return Step(reward=reward, done=True, success=self.passing and reward >= self.passing)

    REPLIES = {"0": ["9a", "9b", "1"], "1": ["2a", "2b", "2c"], "2": ["3", "6", "5"]}
    STREAMS = {task: itertools.cycle(replies) for task, replies in REPLIES.items()}

    def policy(messages):
        return next(STREAMS[messages[0]["content"]])
"""


@pytest.mark.parametrize(
    ("kind", "passing", "min_reward", "expected"),
    [
        ("sft", None, None, [["6"], ["9a"], ["9b"]]),  # The mean is 4.3.
        ("sft", 8, None, [["9a"], ["9b"]]),
        ("sft", 8, 2, [["2a"], ["2b"], ["2c"], ["6"], ["9a"], ["9b"]]),
        ("dpo", None, None, [["6", "3"], ["9a", "1"]]),
    ],
)
def test_which_episodes_are_the_best(prepare, write, kind, passing, min_reward, expected):
    file = write("scored.py", SCORED)
    grpoctl.collect({"env.name": f"{file}:Scored", "rollout.policy": f"{file}:policy", "env.args.passing": passing})
    text = prepare(kind, "run1", {"warm_start.min_reward": min_reward}).text
    assert sorted([side[0].partition("[")[2].removesuffix(f"{END}]") for side in sides] for sides in text) == expected


def test_episodes_of_held_out_tasks_are_left_out(prepare, write):
    save_rows([{"prompt": f"Say {n}."} for n in range(40)], "tasks.jsonl")
    write("all.py", "def reply(messages): return 'fine'\ndef score(completion): return 1.0\n")
    grpoctl.collect({"data.path": "tasks.jsonl", "rollout.policy": "all.py:reply", "reward.functions": "all.py:score"})
    splits = {"data.path": "tasks.jsonl", "data.use_splits": True, "rollout.policy": "all.py:reply"}
    grpoctl.collect(splits | {"reward.functions": "all.py:score", "rollout.num_generations": 1})
    train, seen = {episode.task.id for episode in stored("run2")}, prepare("sft", "run1")
    assert set(seen.trained_on) == train and len(seen.examples) == len(train) < 40


def test_rows_with_a_held_out_prompt_or_split_are_left_out(prepare):
    tasks = [{"prompt": f"A {split} task", "split": split, "answer": "x"} for split in ("train", "val", "test")]
    rows = [{"prompt": task["prompt"].upper(), "completion": task["split"]} for task in tasks]
    rows.append({"prompt": "Another", "completion": "x", "split": "validation"})
    seen = prepare("sft", rows, {"data.path": save_rows(tasks, "tasks.jsonl"), "reward.functions": "exact_match"})
    assert seen.text == [[[f"{asked('A TRAIN TASK')}[train{END}]"]]] and len(seen.trained_on) == 2  # Id and prompt.


def test_what_cannot_be_learnt_is_skipped_by_line_and_nothing_is_cut(prepare, caplog):
    rows = [PAIRS[0], PAIRS[0] | {"rejected": "x" * 100}, PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}]
    assert len(prepare("dpo", rows, {"rollout.max_context": 64}).examples) == 1
    long, same = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "too long" in long and long.endswith("rows.jsonl:2") and "the same" in same and same.endswith("jsonl:3")


@pytest.fixture
def refusal(cli, tiny_model, monkeypatch):
    def refusal(*arguments):
        monkeypatch.setattr("grpoctl.session.weights.Weights.load", lambda *_, **__: pytest.fail("weights loaded"))
        before = cli.json("runs")
        error = cli.json(*arguments, "--model", tiny_model, status=2)["error"]
        assert cli.json("runs") == before
        return error

    return refusal


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("sft", PAIRS[0], "there is no completion"),
        ("dpo", {"prompt": "Q", "chosen": "A", "rejected": None}, "there is no rejected"),
        ("sft", {"prompt": " ", "completion": "A"}, "the prompt is empty"),
        ("sft", {"messages": [user("Q")]}, "no assistant's reply"),
        ("sft", {"messages": [{"by": "human", "value": "Q"}]}, "each have a role"),
        ("sft", {"messages": [user("Q"), assistant("") | {"tool_calls": [{}]}]}, "tool_calls"),
        ("sft", ROWS[0] | {"images": ["a.png"]}, "the image 'a.png' cannot be read"),
        ("sft", ROWS[0] | {"label": False}, "label is false"),
        ("sft", ROWS[0] | {"label": "False"}, "label is false"),
        ("sft", {"prompt": [user("Q"), assistant("So")], "completion": "A"}, "would be a second one"),
        ("sft", {"text": " "}, "expected some text"),
        ("dpo", {"chosen": [user("Q"), assistant("A")], "rejected": [user("R"), assistant("B")]}, "do not share"),
    ],
)
def test_a_bad_row_is_refused_by_line(refusal, kind, row, cause):
    error = refusal(kind, "--data", save_rows([ROWS[0], row]))
    assert "rows.jsonl:2: " in error and cause in error


@pytest.mark.parametrize(
    ("collected", "command", "cause"),
    [
        ([], ["sft"], "either --from-run RUN or --data FILE"),
        ([], ["sft", "--from-run", "run1", "--data", "rows.jsonl"], "either --from-run RUN or --data FILE"),
        ([], ["dpo", "--from-run", "run1"], "tie in all 2 groups"),
        (["--split", "test"], ["sft", "--from-run", "run1"], "held out"),
        (["--policy", "noop"], ["sft", "--from-run", "run1"], "none is worth imitating"),
        ([], ["sft", "--from-run", "run1", "--set", "warm_start.min_reward=2"], "Lower warm_start.min_reward"),
        ([], ["sft", "--from-run", "run1", "--set", "rollout.seeds=0:1"], "picks no tasks"),
        ([], ["sft", "--data", "rows.jsonl", "--reward", "exact_match"], "Name the tasks"),
        ([], ["sft", "--data", "rows.jsonl", "--set", "rollout.max_context=8"], "Nothing is left"),
        ([], ["sft", "--data", "missing.jsonl"], "Cannot read missing.jsonl"),
    ],
)
def test_what_cannot_work_is_refused(cli, refusal, collected, command, cause):
    save_rows(ROWS)
    cli("collect", "--policy", "expert", "--seeds", "0:2", "--num-generations", 2, *collected)
    assert cause in refusal(*command)
