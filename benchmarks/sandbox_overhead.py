"""What an `swe` episode's set-up and grading cost on bubblewrap, against a bare pytest run of the same tests.

    python benchmarks/sandbox_overhead.py [--tasks 20] [--repeats 3]

The episode opens its sandbox, starts the REPL, writes the solution, is graded in a second sandbox and closes both.
The bare run is `python -m pytest` on the solved project with no plug-ins and no bytecode of the project's own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from grpoctl.envs.swe import Swe
from grpoctl.envs.swe.bundled import bundled_problems
from grpoctl.envs.swe.tasks.index import Problem
from grpoctl.envs.swe.tasks.installing import write_folder

from grpoctl import Context, Message, Task

TARGET = 1.5


def episode_seconds(problem: Problem, context: Context) -> float:
    path = problem.target.path
    reply = Message("assistant", f"write_file({path!r}, {problem.project.files[path].decode()!r})\nFINAL()")
    began = time.perf_counter()
    env = Swe()
    env.context = context
    try:
        env.reset(Task(problem.target.id))
        step = env.step(reply)
    finally:
        env.close()
    seconds = time.perf_counter() - began
    if step.reward != 1:
        sys.exit(f"The solution of {problem.target.id} scored {step.reward}: {step.info}")
    return seconds


def bare_seconds(problem: Problem) -> float:
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(problem.project.roots)}
    command = [sys.executable, "-B", "-m", "pytest", "-q", *problem.index.scopes[problem.target.path]]
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), problem.project.files)
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    everything = [problem for problems in bundled_problems().values() for problem in problems]
    problems = random.Random(0).sample(everything, options.tasks)
    with tempfile.TemporaryDirectory() as cache:
        context = Context(owner=Path(cache).name, cache=Path(cache), max_turns=6)
        episode_seconds(problems[0], context)  # The first sandbox of a home copies pytest into the cache.
        bare_seconds(problems[0])
        pairs = [(episode_seconds(problem, context), bare_seconds(problem)) for problem in problems * options.repeats]
    episode, bare = map(statistics.median, zip(*pairs, strict=True))
    figures = {"episode_seconds": episode, "bare_seconds": bare, "ratio": episode / bare, "target": TARGET}
    print(json.dumps({"runs": len(pairs)} | {name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
