"""grpoctl's side of the benchmarks."""

import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workload import BETA, GROUP, RANK, RATE, Shape

import grpoctl
from grpoctl import Env, Message, Split, Step, Task
from grpoctl.core.settings import TrainSettings

# Neither TRL nor release 0.1.0 checks its updates, so steps are timed without that. learning_rates.py gives its cost.
UNGUARDED = {"train.guard": False} if "guard" in TrainSettings.model_fields else {}


class Words(Env):
    rewarded = False

    def __init__(self, file: str) -> None:
        self.texts = json.loads(Path(file).read_text())

    def tasks(self, split: Split) -> list[Task]:
        return [Task(f"{split}{place}", {"text": text}) for place, text in enumerate(self.texts["prompts"])]

    def reset(self, task: Task) -> list[Message]:
        self.left = self.context.max_turns
        return [Message("user", task.data["text"])]

    def step(self, reply: Message) -> Step:
        self.left -= 1
        if not self.left:
            return Step(done=True)
        return Step([Message("user", random.Random(reply.content).choice(self.texts["observations"]))])


def step_bounds(shape: Shape, steps: int, folder: Path) -> list[float]:
    """When the first step began, and when each ended."""
    times: list[float] = []
    train(shape, steps, folder, lambda: times.append(time.perf_counter()))
    return times


def train(shape: Shape, steps: int, folder: Path, between_steps: Callable[[], object], **changes: Any) -> Any:
    """`between_steps` is also called before the first step and after the last. `changes` replace settings."""
    os.environ["GRPOCTL_HOME"] = str(folder / "home")
    settings = {
        "env": {"name": f"{__file__}:Words", "args": {"file": str(folder / "texts.json")}},
        "data.holdout": 0,
        "reward.functions": [f"{Path(__file__).with_name('workload.py')}:untied"],
        "model": {"name": shape.model, "dtype": "fp32"},
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "rollout": {"num_generations": GROUP, "max_new_tokens": shape.reply, "max_turns": shape.turns},
        "rollout.ignore_eos": True,
        "train": {"steps": steps, "groups_per_step": shape.groups, "learning_rate": RATE},
        "grpo.beta": BETA,
        "checkpoint.save_steps": 1,
        **UNGUARDED,
    }

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            assert event.metrics["reply_tokens"] == shape.turns * shape.reply
            assert event.metrics["groups_with_signal"] == shape.groups
        if event.stage == "Training" and (event.metrics or not event.done):
            between_steps()

    return grpoctl.train(settings | changes, config="", on_progress=watch)
