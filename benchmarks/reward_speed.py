"""How long `collect` takes to grade: 64 calls of 0.5 s, async and plain, and many calls of an instant reward.

    python benchmarks/reward_speed.py [--workers 16] [--repeats 5] [--only instant]

A scripted policy plays, so there is no sampling to hide behind. `seconds` runs from the start of play until the last
grade is stored. It counts the start of every worker but the first. `whole_seconds` is the whole call of `collect`, and
so adds reading tasks, starting the first worker and the run's summary. `cpu_seconds` is that call's CPU time, in all
processes. None counts importing grpoctl, since one run comes before those that are timed. All are medians.

For a baseline, run this file with the Python of release 0.1.0 and `--only instant` or `--only async`.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import grpoctl

GROUP_SIZE = 8
SLOW_CALLS, INSTANT_CALLS = 64, 4096
TARGET_SECONDS = 4.0
REWARDS = """
import asyncio, time

async def awaiting(completion):
    await asyncio.sleep(0.5)
    return 0.25

def sleeping(completion):
    time.sleep(0.5)
    return 0.25

def instant(completion):
    return 0.25

def instant_group(completions):
    return [0.25] * len(completions)
"""


def collect_seconds(folder: Path, function: str, episodes: int, more: dict[str, int]) -> dict[str, float]:
    tasks = folder / f"{episodes}.txt"
    tasks.write_text("".join(f"Say {number}.\n" for number in range(episodes // GROUP_SIZE)))
    settings = {
        "data.path": str(tasks),
        "reward.functions": [f"{folder / 'rewards.py'}:{function}"],
        "rollout.policy": "noop",
        "rollout.num_generations": GROUP_SIZE,
    }
    reached: dict[int, float] = {}
    began, used = time.perf_counter(), sum(os.times()[:4])
    result = grpoctl.collect(settings | more, on_progress=lambda at: reached.setdefault(at.done, time.perf_counter()))
    whole, cpu = time.perf_counter() - began, sum(os.times()[:4]) - used
    if (result["episodes"], result["errors"], result["mean_reward"]) != (episodes, 0, 0.25):
        sys.exit(f"{function} did not grade every episode: {result}")
    return {"seconds": reached[episodes] - reached[0], "whole_seconds": whole, "cpu_seconds": cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["async", "plain", "instant"])
    options = parser.parse_args()
    cases = [
        ("async", "awaiting", SLOW_CALLS, {}),
        ("plain", "sleeping", SLOW_CALLS, {"reward.workers": options.workers}),
        ("instant", "instant", INSTANT_CALLS, {}),
        ("instant", "instant_group", INSTANT_CALLS, {}),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["GRPOCTL_HOME"] = str(folder / "home")
        (folder / "rewards.py").write_text(REWARDS)
        collect_seconds(folder, "instant", GROUP_SIZE, {})
        for kind, function, episodes, more in cases:
            if options.only in (None, kind):
                times = [collect_seconds(folder, function, episodes, more) for _ in range(options.repeats)]
                medians = {key: round(statistics.median(run[key] for run in times), 3) for key in times[0]}
                target = {} if kind == "instant" else {"target": TARGET_SECONDS}
                print(json.dumps({"reward": function, "episodes": episodes, **more, **medians, **target}), flush=True)


if __name__ == "__main__":
    main()
