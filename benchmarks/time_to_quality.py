"""How long grpoctl and TRL train until held-out success on `extract` reaches 90%, by default with the demo's settings.

After each step both answer the same `val` tasks greedily. The clock is stopped for that, and for loading. grpoctl's
steps include its guard. The two draw their own tasks and adapters, so the seeds are independent samples, not pairs.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import ttest_ind
from step_time import apart
from workload import ENVIRONMENT, MODEL

TARGET, MOST_STEPS, VAL_TASKS = 0.9, 30, 32

Curve = list[tuple[float, float]]
"""Each step's seconds, and the success after it."""


class Settings(NamedTuple):
    groups: int = 4
    group_size: int = 8
    rate: float = 3e-4

    @classmethod
    def parse(cls, text: str) -> "Settings":
        groups, group_size, rate = text.split(",")
        return cls(int(groups), int(group_size), float(rate))


class Reached(Exception):
    pass


def ours(folder: Path, seed: int, given: Settings) -> Curve:
    import grpoctl

    os.environ["GRPOCTL_HOME"] = str(folder / "home")
    seconds: list[float] = []
    successes: list[float] = []

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            seconds.append(event.metrics["step_seconds"])
        elif event.stage == "Validation" and event.done:
            successes.append(event.metrics["val/success"])
            if successes[-1] >= TARGET:
                raise Reached

    with suppress(Reached):
        settings = {"run.seed": seed, "eval.eval_steps": 1, "eval.val_tasks": VAL_TASKS, "train.steps": MOST_STEPS}
        options = {"groups_per_step": given.groups, "num_generations": given.group_size, "learning_rate": given.rate}
        grpoctl.train(settings, recipe="demo", config="", on_progress=watch, **options)
    return list(zip(seconds, successes, strict=True))


def theirs(folder: Path, seed: int, given: Settings) -> Curve:
    import trl_side
    from datasets import Dataset
    from grpoctl.envs.extract import Extract
    from transformers import TrainerCallback, set_seed
    from trl import GRPOTrainer

    from grpoctl import Message, Step, Task
    from grpoctl.phases.upkeep.self_test.with_trl import trl_config

    train, val = Extract().tasks("train"), Extract().tasks("val")[:VAL_TASKS]
    tokens = Extract.defaults["rollout.max_new_tokens"]
    curve: Curve = []

    def prompt(task: Task) -> list[dict[str, Any]]:
        return [message.to_dict() for message in Extract().reset(task)]

    def played(task: Task, reply: str) -> Step:
        env = Extract()
        env.reset(task)
        return env.step(Message("assistant", reply))

    def reward(completions: list[Any], place: list[int], **_: Any) -> list[float]:
        return [played(train[at], reply[0]["content"]).reward for at, reply in zip(place, completions, strict=True)]

    class Watch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, _: Any, __: Any, control: Any, model: Any, processing_class: Any, **___: Any) -> None:
            seconds, tokenizer = time.perf_counter() - self.began, processing_class
            framing = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
            inputs = tokenizer.apply_chat_template(list(map(prompt, val)), **framing).to(model.device)
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
            replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            curve.append((seconds, sum(bool(step.success) for step in map(played, val, replies)) / len(val)))
            control.should_training_stop |= curve[-1][1] >= TARGET

    settings = {"max_completion_length": tokens, "learning_rate": given.rate, "beta": 0.0, "max_steps": MOST_STEPS}
    rows = Dataset.from_list([{"prompt": prompt(task), "place": place} for place, task in enumerate(train)])
    micro_batch = min(given.group_size, 8)
    config = trl_config(
        folder, trl_side.DEVICE, "fp32", given.group_size, given.groups, micro_batch, seed=seed, **settings
    )
    set_seed(seed)  # The trainer draws its adapter before it sets the seed.
    GRPOTrainer(MODEL, reward, config, train_dataset=rows, peft_config=trl_side.lora(), callbacks=[Watch()]).train()
    return curve


def summary(mine: list[Curve], trl: list[Curve]) -> str:
    """Welch's 95% intervals: for the ratio of the times' geometric means, and for success after the first step."""
    times = [[sum(seconds for seconds, _ in curve) for curve in side] for side in (trl, mine)]
    slow, fast = map(geometric_mean, times)
    low, high = np.exp(ttest_ind(*map(np.log, times), equal_var=False).confidence_interval())
    firsts = [[curve[0][1] for curve in side] for side in (trl, mine)]
    least, most = ttest_ind(*firsts, equal_var=False).confidence_interval()
    return (
        f"grpoctl {fast:.1f} s in {mean(map(len, mine)):.1f} steps, TRL {slow:.1f} s in {mean(map(len, trl)):.1f}: "
        f"{slow / fast:.2f} times [{low:.2f}, {high:.2f}]\n"
        f"success after one step: grpoctl {mean(firsts[1]):.0%}, TRL {mean(firsts[0]):.0%}; "
        f"TRL's lead [{least:+.0%}, {most:+.0%}]"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    for side in ("--ours", "--theirs"):
        parser.add_argument(side, type=Settings.parse, default=Settings(), metavar="GROUPS,GROUP_SIZE,RATE")
    asked = vars(parser.parse_args())
    os.environ.update(ENVIRONMENT | dict(os.environ))
    curves: dict[str, list[Curve]] = {"ours": [], "theirs": []}
    for seed in asked["seeds"]:
        for name, side in {"grpoctl": "ours", "TRL": "theirs"}.items():
            with tempfile.TemporaryDirectory() as folder:
                curve, _ = apart("time_to_quality", side, Path(folder), seed, asked[side])
            curves[side].append(curve)
            total, successes = sum(seconds for seconds, _ in curve), " ".join(f"{s:.0%}" for _, s in curve)
            ending = "reached" if curve[-1][1] >= TARGET else "did not reach"
            print(f"seed {seed}: {name} {ending} it in {len(curve)} steps, {total:.1f} s ({successes})", flush=True)
    if len(asked["seeds"]) > 1:
        print(summary(curves["ours"], curves["theirs"]))


if __name__ == "__main__":
    main()
