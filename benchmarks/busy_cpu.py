"""Times the demo's steps alone and beside one busy process, and alone in another checkout.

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

ALONE, BUSY, OTHER = "alone", "beside a busy process", "the other checkout alone"


def child(steps: int) -> None:
    """Take a step of the demo for each line on stdin, and answer with its seconds."""
    from our_side import UNGUARDED

    import grpoctl

    answers, sys.stdout = sys.stdout, sys.stderr

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and (event.metrics or not event.done):
            print(event.metrics["step_seconds"] if event.metrics else "ready", file=answers, flush=True)
            sys.stdin.readline()

    settings = {"data.holdout": 0, "eval.eval_steps": 0, "checkpoint.save_steps": steps, **UNGUARDED}
    grpoctl.train(settings, recipe="demo", steps=steps, config="", on_progress=watch)


@contextmanager
def running(*command: str, **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def demo(steps: int, python: str) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as home:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = os.environ | {"GRPOCTL_HOME": home}
        with running(python, __file__, "--child", "--steps", str(steps), env=env, **pipes) as process:
            answer(process)
            yield process


def step_seconds(process: subprocess.Popen[str], busy: bool) -> float:
    with running(sys.executable, "-c", "while True: pass") if busy else nullcontext():
        time.sleep(0.2)
        return float(answer(process, "step"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each")
    parser.add_argument("--against", default=sys.executable, metavar="PYTHON", help="the other checkout's interpreter")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(arguments.steps)
        return
    rounds = []
    with ExitStack() as stack:
        pythons = {ALONE: sys.executable, BUSY: sys.executable, OTHER: arguments.against}
        runs = {name: stack.enter_context(demo(arguments.steps, python)) for name, python in pythons.items()}
        for step in range(arguments.steps):
            rounds.append({name: step_seconds(runs[name], name == BUSY) for name in [*runs][:: -1 if step % 2 else 1]})
            print(", ".join(f"{name} {rounds[-1][name]:.2f} s" for name in runs), flush=True)
    for above, below in ((BUSY, ALONE), (ALONE, OTHER)):
        print(f"{above} / {below}: {statistics.median(one[above] / one[below] for one in rounds):.2f}")


if __name__ == "__main__":
    main()
