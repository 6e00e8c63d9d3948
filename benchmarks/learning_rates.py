"""Trains at each of several learning rates, and gives the held-out verdict and what `train.guard` kept and cost.

With no task named it trains the demo. Two dependent tool calls, at which Granite bears far lower rates:

    python examples/airport.py > airport.jsonl
    python benchmarks/learning_rates.py --agent examples/openai_agent.py:agent --data airport.jsonl --reward numeric \\
        --model ibm-granite/granite-4.0-350m --steps 6 --groups-per-step 3 --num-generations 6 --max-new-tokens 48

Only the last checkpoint is validated, so that it is the one tested. The guard's share is of processor time.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from workload import ENVIRONMENT

import grpoctl

RATES = [3e-5, 1e-4, 3e-4, 1e-3, 3e-3]


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        began = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - began)
        return result

    return call


def trial(rate: float, settings: dict[str, Any], options: dict[str, Any]) -> str:
    from grpoctl.learning.guard import Guard

    guarding: list[float] = []
    ends: list[float] = []
    steps: list[str] = []

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and (event.metrics or not event.done):
            ends.append(time.process_time())
        if event.stage == "Training" and event.metrics:
            steps.append(f"{event.metrics['reward']:.2f} x{event.metrics.get('step_scale', 1):.3g}")

    recipe = None if options.keys() & {"env", "agent", "data"} else "demo"
    with mock.patch.multiple(Guard, _sample=timed(Guard._sample, guarding), _check=timed(Guard._check, guarding)):
        result = grpoctl.train(settings, recipe=recipe, config="", on_progress=watch, learning_rate=rate, **options)
    before, after = (result[side]["mean_reward"] for side in ("start", "test"))
    return (
        f"rate {rate:g}: {result['difference']['verdict']}, test reward {before:.2f} to {after:.2f}; "
        f"the guard added {sum(guarding) / (ends[-1] - ends[0] - sum(guarding)):.1%}\n"
        f"  each step's reward and step_scale: {', '.join(steps)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--test-tasks", type=int, default=24)
    parser.add_argument("--no-guard", action="store_true")
    for flag in ("--env", "--agent", "--data", "--reward", "--model"):
        parser.add_argument(flag)
    for flag in ("--steps", "--groups-per-step", "--num-generations", "--max-new-tokens", "--seed"):
        parser.add_argument(flag, type=int)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    rates, settings = options.pop("rates"), {"train.guard": not options.pop("no_guard")}
    settings["eval"] = {"eval_steps": 0, "val_tasks": 1, "test_tasks": options.pop("test_tasks")}
    os.environ.update(ENVIRONMENT | dict(os.environ))
    for rate in rates:
        with tempfile.TemporaryDirectory() as home:
            os.environ["GRPOCTL_HOME"] = home
            print(trial(rate, settings, options), flush=True)


if __name__ == "__main__":
    main()
