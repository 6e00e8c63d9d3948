"""Sweeps 8 candidates on the demo, then trains the paused ones to the end, to see what halving saved and missed.

Each candidate is then set against the one with the best last validation, task by task. `--home DIR` keeps the runs,
and the same command goes on from them.
"""

import argparse
import os
import tempfile

from workload import ENVIRONMENT

import grpoctl
from grpoctl.reporting.differences import paired

TRIED = {"train.learning_rate": [1e-5, 1e-4, 3e-4, 1e-3], "lora.r": [4, 16]}


def last_validation(run: str) -> dict[str, float]:
    rows = grpoctl.sql(
        f"""SELECT task_id, avg(reward) AS reward FROM episodes WHERE (run, split) = ('{run}', 'val')
        AND step = (SELECT max(step) FROM episodes WHERE (run, split) = ('{run}', 'val')) GROUP BY task_id"""
    )
    return {row["task_id"]: row["reward"] for row in rows}


def trial(options: dict[str, int], val_tasks: int, test_tasks: int) -> None:
    settings = {"eval": {"eval_steps": 0, "val_tasks": val_tasks, "test_tasks": test_tasks}}
    if any(run["name"] == "demo" for run in grpoctl.runs()):
        swept = grpoctl.resume("demo")
    else:
        swept = grpoctl.sweep(settings, try_=TRIED, name="demo", recipe="demo", config="", **options)
    for row in swept["runs"]:
        grpoctl.resume(row["run"])
    scores = {row["run"]: last_validation(row["run"]) for row in swept["runs"]}
    best = max(scores, key=lambda run: sum(scores[run].values()))
    print(f"The sweep took {swept['steps']} of {swept['steps_in_full']} steps, and picked {swept['best']}.")
    for row in swept["runs"]:
        behind = paired(scores[best], scores[row["run"]])
        print(
            f"{row['run']} {row['settings']}: {row['score']:.3f} at step {row['step']}; in full, val"
            f" {behind.mean_b:.3f} ({behind.delta:+.3f} from the best, p = {behind.p_value:.2g})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home")
    defaults = {"steps": 8, "groups-per-step": 1, "num-generations": 8, "val-tasks": 16, "test-tasks": 2, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    os.environ.update(ENVIRONMENT | dict(os.environ))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GRPOCTL_HOME"] = options.pop("home") or scratch
        trial(options, options.pop("val_tasks"), options.pop("test_tasks"))


if __name__ == "__main__":
    main()
