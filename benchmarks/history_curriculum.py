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

GROUP, GROUPS_PER_VALIDATION, MOST_GROUPS, TARGET = 8, 16, 640, 0.35
SETTINGS = {
    "model.name": MODEL,
    "env.name": f"{Path(__file__).with_name('word_puzzles.py')}:WordPuzzles",
    "rollout": {"num_generations": GROUP, "max_new_tokens": 1, "prefill": "The word is:", "max_concurrency": 256},
}
ARMS = {
    "uniform": {},
    "history": {"curriculum.kind": "history"},
    "unlabelled": {"curriculum.kind": "history", "env.args.scenarios": False},
    "collected": {"curriculum.kind": "history"},
}


class Reached(Exception):
    pass


def training(size: int) -> dict[str, Any]:
    return {
        "train": {"steps": MOST_GROUPS // size, "groups_per_step": size, "learning_rate": 3e-4},
        "eval": {"eval_steps": GROUPS_PER_VALIDATION // size, "val_tasks": None, "temperature": 1.0},
        "eval.num_generations": GROUP,
        "grpo.patience": MOST_GROUPS,
        "checkpoint.save_steps": MOST_GROUPS,
    }


def train(settings: dict[str, Any]) -> tuple[list[tuple[float, float]], float]:
    """The tokens sampled and the success at each validation, and the share of groups that had signal."""
    steps: list[dict[str, float]] = []
    curve: list[tuple[float, float]] = []

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            steps.append(dict(event.metrics))
        elif event.stage == "Validation":
            tokens = sum(step["reply_tokens"] * step["groups"] * GROUP for step in steps)
            curve.append((tokens, event.metrics["val/success"]))
            if steps and curve[-1][1] >= TARGET:
                raise Reached

    with suppress(Reached):
        grpoctl.train(settings, config="", on_progress=watch)
    return curve, sum(step["groups_with_signal"] for step in steps) / sum(step["groups"] for step in steps)


def measure(arm: str, seed: int, size: int, ciphers: bool) -> str:
    settings, collected = SETTINGS | {"run.seed": seed, "env.args.ciphers": ciphers}, 0
    if arm == "collected":
        figures = grpoctl.collect(settings, config="", on_progress=lambda _: None)
        collected = figures["episodes"] * figures["mean_tokens"]
    curve, signal = train(settings | training(size) | ARMS[arm])
    (before, low), (tokens, high) = curve[-2:]
    cost = before + (tokens - before) * (TARGET - low) / (high - low) if high >= TARGET else tokens
    return (
        f"{'' if high >= TARGET else 'over '}{cost:.0f} tokens, {cost + collected:.0f} with any collect; "
        f"{signal:.0%} of groups had signal ({' '.join(f'{success:.1%}' for _, success in curve)})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--groups-per-step", type=int, choices=[1, 2, 4, 8, 16], default=1)
    parser.add_argument("--ciphers", action="store_true", help="train on 1,360 puzzles, of which fewer have signal")
    asked = parser.parse_args()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    for seed in asked.seeds:
        for arm in asked.arms:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["GRPOCTL_HOME"] = folder
                print(f"seed {seed}, {arm}: {measure(arm, seed, asked.groups_per_step, asked.ciphers)}", flush=True)


if __name__ == "__main__":
    main()
