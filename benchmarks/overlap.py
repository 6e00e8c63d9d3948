"""Times a training step with and without `train.lag`, in an environment that waits as long as the update takes.

It waits either before the reply, as one that starts a sandbox does, or after it, as one that runs tests does.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from workload import BETA, ENVIRONMENT, GROUP, MODEL, RANK, RATE

import grpoctl
from grpoctl import Env, Message, Step, Task

GROUPS = 6


class Waiting(Env):
    rewarded = False

    def __init__(self, before: float, after: float) -> None:
        self.before, self.after = before, after

    def reset(self, task: Task) -> list[Message]:
        time.sleep(self.before)
        return [Message("user", f"Write a story about the number {task.seed}.")]

    def step(self, reply: Message) -> Step:
        time.sleep(self.after)
        return Step(done=True)


def timed(options: argparse.Namespace, lag: int, before: float = 0.0, after: float = 0.0) -> tuple[float, float]:
    """The median seconds of a step and of its play. The first step warms up, and with a lag the last plays nothing."""
    settings = {
        "env": {"name": f"{__file__}:Waiting", "args": {"before": before, "after": after}},
        "data.holdout": 0,
        "reward.functions": [f"{Path(__file__).with_name('workload.py')}:untied"],
        "model.name": options.model,
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "rollout": {"num_generations": GROUP, "max_new_tokens": 8, "ignore_eos": True},
        "train": {"steps": 1 + options.steps + lag, "groups_per_step": GROUPS, "learning_rate": RATE, "lag": lag},
        "grpo.beta": BETA,
    }
    metrics = grpoctl.show(grpoctl.train(settings, config="", on_progress=lambda _: None)["run"])["metrics"]
    assert all(value == GROUPS for _, value in metrics["groups_with_signal"])
    step, play = ([value for _, value in metrics[f"{name}_seconds"][1:]] for name in ("step", "rollout"))
    return statistics.median(step[: options.steps]), statistics.median(play)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ENVIRONMENT | dict(os.environ) | {"GRPOCTL_HOME": home})
        step, sampling = timed(options, 0)
        wait = step - sampling
        print(f"Sampling takes {sampling:.2f} s and the update {wait:.2f} s, so the environment waits that long.")
        plain, _ = timed(options, 0, after=wait)
        print(f"  train.lag=0                            {plain:5.2f} s a step", flush=True)
        for place in ("before", "after"):
            seconds, _ = timed(options, 1, **{place: wait})
            print(f"  train.lag=1, waiting {place:6} the reply  {seconds:5.2f} s, {seconds / plain:.2f} of that")


if __name__ == "__main__":
    main()
