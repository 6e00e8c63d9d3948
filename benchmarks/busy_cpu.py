"""Times the demo's steps alone and beside one busy process, and alone with OpenMP's threads spinning as by default.

The three are runs of one seed, so that their steps do the same work. They take each step in turn, in a changing order.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from cpu_passes import answer

ALONE, BUSY, DEFAULT = "alone", "beside a busy process", "alone, libgomp's spin count"
VARIANTS = {ALONE: {}, BUSY: {}, DEFAULT: {"GOMP_SPINCOUNT": "300000"}}


def child(steps: int) -> None:
    """Take a step of the demo for each line on stdin, and answer with its seconds."""
    import grpoctl

    answers, sys.stdout = sys.stdout, sys.stderr

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and (event.metrics or not event.done):
            print(event.metrics["step_seconds"] if event.metrics else "ready", file=answers, flush=True)
            sys.stdin.readline()

    settings = {"data.holdout": 0, "eval.eval_steps": 0, "checkpoint.save_steps": steps}
    grpoctl.train(settings, recipe="demo", steps=steps, config="", on_progress=watch)


@contextmanager
def running(*command: str, **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([sys.executable, *command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def demo(steps: int, variables: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as home:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = os.environ | variables | {"GRPOCTL_HOME": home}
        with running(__file__, "--child", "--steps", str(steps), env=env, **pipes) as process:
            answer(process)
            yield process


def step_seconds(process: subprocess.Popen[str], busy: bool) -> float:
    with running("-c", "while True: pass") if busy else nullcontext():
        time.sleep(0.2)
        return float(answer(process, "step"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(arguments.steps)
        return
    rounds = []
    with ExitStack() as stack:
        runs = {name: stack.enter_context(demo(arguments.steps, variables)) for name, variables in VARIANTS.items()}
        for step in range(arguments.steps):
            rounds.append({name: step_seconds(runs[name], name == BUSY) for name in [*runs][:: -1 if step % 2 else 1]})
            print(", ".join(f"{name} {rounds[-1][name]:.2f} s" for name in runs), flush=True)
    for above, below in ((BUSY, ALONE), (ALONE, DEFAULT)):
        print(f"{above} / {below}: {statistics.median(one[above] / one[below] for one in rounds):.2f}")


if __name__ == "__main__":
    main()
