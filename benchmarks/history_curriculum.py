"""How many tokens training samples until held-out success reaches a target: uniform draws against `history`.

Most of the word puzzles are out of the model's reach. A reply is one token, so that a run takes about a minute.
Success is that of sampled replies to the `val` puzzles, and is interpolated between validations.
"""

import argparse
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from workload import ENVIRONMENT, MODEL

import grpoctl

GROUP, GROUPS_PER_STEP, EVAL_STEPS, MOST_STEPS = 8, 4, 4, 80
SETTINGS = {
    "model.name": MODEL,
    "env.name": f"{Path(__file__).with_name('word_puzzles.py')}:WordPuzzles",
    "rollout": {"num_generations": GROUP, "max_new_tokens": 1, "prefill": "The word is:", "max_concurrency": 256},
}
TRAINING = {
    "train": {"steps": MOST_STEPS, "groups_per_step": GROUPS_PER_STEP, "learning_rate": 3e-4},
    "eval": {"eval_steps": EVAL_STEPS, "val_tasks": None, "temperature": 1.0, "num_generations": GROUP},
}
ARMS = {
    "uniform": {},
    "history": {"curriculum.kind": "history"},
    "unlabelled": {"curriculum.kind": "history", "env.args.scenarios": False},
    "collected": {"curriculum.kind": "history"},
}


class Reached(Exception):
    pass


def train(settings: dict[str, Any], target: float) -> tuple[list[tuple[float, float]], float]:
    """The tokens sampled and the success at each validation, and the share of groups that had signal."""
    steps: list[dict[str, float]] = []
    curve: list[tuple[float, float]] = []

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            steps.append(dict(event.metrics))
        elif event.stage == "Validation":
            tokens = sum(step["reply_tokens"] * step["groups"] * GROUP for step in steps)
            curve.append((tokens, event.metrics["val/success"]))
            if steps and curve[-1][1] >= target:
                raise Reached

    with suppress(Reached):
        grpoctl.train(settings | TRAINING, config="", on_progress=watch)
    return curve, sum(step["groups_with_signal"] for step in steps) / (len(steps) * GROUPS_PER_STEP)


def measure(arm: str, seed: int, target: float) -> str:
    settings, collected = SETTINGS | {"run.seed": seed}, 0
    if arm == "collected":
        figures = grpoctl.collect(settings, config="", on_progress=lambda _: None)
        collected = figures["episodes"] * figures["mean_tokens"]
    curve, signal = train(settings | ARMS[arm], target)
    (before, low), (tokens, high) = curve[-2:]
    cost = before + (tokens - before) * (target - low) / (high - low) if high >= target else tokens
    return (
        f"{'' if high >= target else 'over '}{cost:.0f} tokens, {cost + collected:.0f} with any collect; "
        f"{signal:.0%} of groups had signal ({' '.join(f'{success:.1%}' for _, success in curve)})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--target", type=float, default=0.35)
    asked = parser.parse_args()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    for seed in asked.seeds:
        for arm in asked.arms:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["GRPOCTL_HOME"] = folder
                print(f"seed {seed}, {arm}: {measure(arm, seed, asked.target)}", flush=True)


if __name__ == "__main__":
    main()
