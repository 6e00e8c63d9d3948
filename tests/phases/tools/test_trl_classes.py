import json
import math
import random
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import grpoctl
from grpoctl import RunError, UsageError
from grpoctl.inputs.tools.snapshots import snapshot, stand_in
from grpoctl.inputs.tools.trl_classes import written_for_trl
from grpoctl.registry.home import to_json

pytestmark = pytest.mark.filterwarnings("ignore:The tool .* raised")

JUG = '''
    import asyncio
    from typing import Literal

    class Jug:
        unit = "litres"

        def __init__(self, size=9):
            self.size, self.client, self.api_key = size, object(), "k3y-0f-the-jug-1234"

        def reset(self, wanted, **kwargs):
            self.wanted, self.level, self._spilt = wanted, 0, 0
            return f" Fill it to {wanted}."

        async def get_reward(self):
            return float(self.level == self.wanted)

        @property
        def share(self):
            return self.level / self.size

        def step(self, amount: int, tap: Literal["hot", "cold"] = "cold") -> dict:
            """Pour some in.

            Args:
                amount: How much.
                tap: From where.

            Returns:
                The level.
            """
            if self.level + amount > self.size:
                raise ValueError("It would spill.")
            self.level += amount
            return {"level": self.level}

        @staticmethod
        def wait():
            """Do nothing."""

    async def half(number: float) -> float:
        """Halve a number.

        Args:
            number: Any.
        """
        await asyncio.sleep(0)
        return number / 2

    def fullness(environments, **kwargs):
        return [env.share for env in environments]
'''
ROWS = [{"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A jug."}], "wanted": 3}]


@pytest.fixture
def jug(write):
    return {"env": write("jug.py", JUG) + ":Jug", "data": ROWS}


def test_schemas_messages_and_rewards_are_trls(rig, jug, tiny_model, monkeypatch, trl_on_a_cpu):
    import tiny
    import trl
    from datasets import Dataset
    from transformers.utils import get_json_schema
    from trl.chat_template_utils import qwen3_chat_template

    mistakes = [
        ("step", {"amount": 70}),
        ("drink", {}),
        ("step", {"litres": 1}),
        ("step", {}),
        ("step", {"amount": "one"}),
    ]
    replies = [
        rig.spelled(("step", {"amount": 1}), ("wait", {}), ("half", {"number": 3})),
        rig.spelled(*mistakes, ("half", {"number": None})),
        rig.spelled(("step", {"amount": 2, "tap": "hot"})),
    ]
    (ours,) = rig.play(*replies, **jug, tool="jug.py:half", reward="jug.py:fullness")

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    code, words, left, seen = runpy.run_path("jug.py"), tiny.tokenizer(qwen3_chat_template), [*replies, "Done."], {}

    def fullness(**arguments):
        seen.update(arguments)
        return code["fullness"](**arguments)

    def generate(prompts, *_, **__):
        return [words.encode(left.pop(0) + "<|im_end|>")] * 2, None, None

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4000}
    trainer = trl.GRPOTrainer(
        tiny_model,
        fullness,
        trl.GRPOConfig("out", use_cpu=True, bf16=False, report_to="none", **sizes),
        Dataset.from_list(ROWS),
        processing_class=words,
        tools=[code["half"]],
        environment_factory=code["Jug"],
    )
    monkeypatch.setattr(trainer, "_generate_single_turn", generate)
    trainer.model.train()
    trainer._generate_and_score_completions(ROWS * 2)
    assert ours.messages[0].extra["tools"] == list(map(get_json_schema, trainer.tools))
    assert [m.content for m in ours.messages[:2]] == [m["content"] for m in seen["prompts"][0]]
    theirs = [message for message in seen["completions"][0] if message["role"] == "tool"]
    assert [m.to_dict() for m in ours.messages if m.role == "tool"] == theirs and len(theirs) == 10
    metrics = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert ours.reward == pytest.approx(metrics["reward"]) == 1 + 3 / 9
    assert ours.parts["Jug"] == metrics["rewards/Jug/mean"]
    assert ours.parts["tool_calls"] == metrics["tools/call_frequency"]
    assert ours.parts["tool_failures"] / 10 == pytest.approx(metrics["tools/failure_frequency"])


def test_the_state_is_stored_for_a_rescore_without_its_secret(rig, jug, write, home):
    write("pour.py", f"def pour(messages):\n    return {rig.spelled(('step', {'amount': 1}))!r}")
    played = grpoctl.collect(**jug, policy="pour.py:pour", env_arg={"size": 4}, max_turns=3, num_generations=2)
    assert played["mean_reward"] == 1 and rig.stored("run1")[0].outcome == "max_turns"
    write("new.py", "def get_share(environments):\n    return [env.share for env in environments]")
    write("more.py", "def unit(**kwargs):\n    return [len(env.unit) for env in kwargs['environments']]")
    assert grpoctl.rescore("run1", reward=["new.py:get_share", "more.py:unit"])["mean_reward"] == 1 + 3 / 4 + 6
    assert not [path for path in home.rglob("*") if path.is_file() and b"k3y-0f" in path.read_bytes()]


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("getattr(env, 'client', 0)", "Jug.client, which holds a object"),
        ("env.wait()", "Jug.wait, which is a method"),
        ("hasattr(env, '_spilt')", "Jug._spilt, which is private"),
        ("isinstance(env, Jug)", "the environment's class"),
        ("len(env.api_key)", "Jug.api_key, which looks like a secret"),
    ],
)
@pytest.mark.parametrize("handler", ["raise", "return [0]"])
def test_what_the_copy_lacks_is_named_and_never_scored(rig, jug, write, expression, said, handler):
    body = f"    try:\n        return [{expression} for env in environments]\n    except Exception:\n        {handler}"
    write("r.py", f"from jug import Jug\ndef reads(environments):\n{body}")
    with pytest.raises(RunError, match=said):
        rig.play(**jug, reward="r.py:reads")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["a", "$type", "é"])
VALUES = st.recursive(
    SCALARS | st.sets(SCALARS) | st.frozensets(SCALARS) | st.lists(SCALARS).map(Counter),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS | st.tuples(SCALARS), inner),
    max_leaves=8,
)


@given(VALUES)
def test_the_copy_holds_exactly_what_the_object_did(value):
    copy = stand_in(json.loads(to_json(snapshot(SimpleNamespace(value=value, odd=math.nan)))), [])
    assert copy.value == value and type(copy.value) is type(value) and math.isnan(copy.odd)
    assert not hasattr(copy, "absent")


def test_a_corpus_or_a_cycle_is_left_out():
    cycle = []
    cycle.append(cycle)
    assert snapshot(SimpleNamespace(rows=["text"] * 10**6, cycle=cycle))["left_out"].keys() == {"rows", "cycle"}


class Dice:
    def reset(self, **kwargs):
        return f"Beat {random.randrange(10**9)}."

    def roll(self):
        """Roll."""
        import numpy

        return random.random(), numpy.random.rand()


@pytest.mark.parametrize("data", [None, [{"prompt": "Play. "}] * 3, [{"level": 1}] * 3])
def test_a_class_that_draws_its_tasks_gives_a_group_one_start_and_a_rerun_the_same(rig, data):
    before, roll = random.getstate(), rig.spelled(("roll", {}))
    runs = [rig.play(roll, roll, env=Dice, data=data, num_generations=4, seeds="0:3") for _ in range(2)]
    first, second = ([(e.task.id, e.messages[0].content, *rig.results(e)) for e in run] for run in runs)
    assert first == second and len(first) == 12
    assert {len(set(column)) for column in zip(*first, strict=True)} == {3} and first[0][2] != first[0][3]
    assert random.getstate() == before


def test_starts_that_differ_for_another_reason_are_warned_of(rig):
    class Counting:
        games = iter(range(99))

        def reset(self, **kwargs):
            return f"Game {next(self.games)}"

    with pytest.warns(match="gave different prompts for one task"):
        rig.play(env=Counting, num_generations=2)


def test_rows_with_one_prompt_are_split_by_their_other_columns_and_trained_on(rig, jug, tiny_model):
    jug["data"] = [{"prompt": "A jug.", "wanted": wanted} for wanted in range(20)]
    grpoctl.train(**jug, model=tiny_model, steps=1, max_new_tokens=4, num_generations=2, groups_per_step=1)
    wanted = {
        split: {e.task.data["wanted"] for e in rig.stored("run1") if e.split == split}
        for split in grpoctl.Split.__args__
    }
    assert all(wanted.values()) and sum(map(len, wanted.values())) == len(set().union(*wanted.values()))


def test_what_cannot_be_played_is_refused(rig, jug, write):
    with pytest.raises(UsageError, match=r"Jug.reset\(\) cannot take .*missing a required argument: 'wanted'"):
        rig.play(env=jug["env"])
    with pytest.raises(UsageError, match="not a dict"):
        rig.play(env={"dice": Dice})
    with pytest.raises(UsageError, match="Did you mean 'size'"):
        rig.play(**jug, env_arg={"sise": 1})
    with pytest.raises(UsageError, match="returned no text, and there is no prompt"):
        rig.play(env=write("a.py", "class A:\n    def reset(self, **row): pass") + ":A", data=None)
    Path("jug.py").write_text(Path("jug.py").read_text().replace('"""Do nothing."""', "pass"))
    with pytest.raises(UsageError, match=r"Jug\.wait has no schema"):
        rig.play(**jug)


@pytest.mark.parametrize("reset", [lambda self, task: [], lambda self, task, **k: [], lambda self, *a, **k: []])
def test_a_plain_class_with_reset_and_step_is_still_ours(reset):
    assert not written_for_trl(type("Plain", (), {"reset": reset, "step": lambda self, reply: None}))
