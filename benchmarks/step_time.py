"""Times whole training steps for grpoctl and for TRL's GRPOTrainer, in turn, each in a process of its own.

A step is sampling, reward, the reference pass and the update, and for grpoctl also its registry and a checkpoint.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from workload import ENVIRONMENT, GROUP, MODEL, RANDOM_MODELS, SHAPES, Shape, necessary_flops, peak_memory, texts


def call(module: str, function: str, *arguments: Any) -> tuple[Any, int]:
    sys.stdout = sys.stderr
    result = getattr(import_module(module), function)(*arguments)
    return result, peak_memory()


def apart(module: str, function: str, *arguments: Any) -> tuple[Any, int]:
    """A function's result and its peak memory, from a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(call, module, function, *arguments).result()


def timed(name: str, module: str, shape: Shape, plan: argparse.Namespace, *arguments: Any, against: float = 0) -> float:
    """The median step, after those to warm up."""
    steps = plan.warm_up + plan.steps
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "texts.json").write_text(json.dumps(texts(shape, steps)))
        times, peak = apart(module, "step_bounds", shape, steps, Path(folder), *arguments)
    seconds = [later - earlier for earlier, later in pairwise(times[plan.warm_up :])]
    median, each = statistics.median(seconds), " ".join(f"{value:.1f}" for value in seconds)
    ratio = f", {median / against:.2f} times grpoctl's" if against else ""
    print(f"  {name:36} {median:6.1f} s ({each}){ratio}, peak {peak / 1e9:.2f} GB", flush=True)
    return median


def compare(shape: Shape, arguments: argparse.Namespace) -> None:
    ours = timed("grpoctl", "our_side", shape, arguments)
    if shape.model == MODEL:  # The floor counts a Llama's products.
        flops = necessary_flops(shape)
        for kind, rate in zip(("best", "median"), apart("workload", "matmul_rates")[0], strict=True):
            label, floor = f"floor at the {kind} {rate / 1e9:.0f} GFLOP/s", flops / rate
            print(f"  {label:36} {floor:6.1f} s; grpoctl takes {ours / floor:.2f} times that", flush=True)
    if arguments.no_trl:
        return
    for rows in arguments.trl_micro_batches or [apart("trl_side", "fastest_micro_batch", shape)[0]]:
        continuous = arguments.trl_continuous_batching
        label = f"TRL, micro-batch {rows}" + (", continuous" if continuous else "")
        timed(label, "trl_side", shape, arguments, rows, continuous, against=ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--random-model", choices=RANDOM_MODELS, help=f"of that shape, in place of {MODEL}")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--warm-up", type=int, default=1, help="steps before those")
    parser.add_argument("--groups", type=int, help="in place of each shape's own number")
    parser.add_argument("--no-trl", action="store_true", help="time grpoctl alone")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="by default its fastest, found by a trial")
    parser.add_argument("--trl-continuous-batching", action="store_true")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    with tempfile.TemporaryDirectory() as folder:
        if arguments.random_model:
            parameters = apart("workload", "save_random_model", arguments.random_model, Path(folder))[0]
            print(f"{arguments.random_model}: {parameters / 1e6:.0f}M random weights", flush=True)
        for name in arguments.shapes:
            shape = replace(SHAPES[name], model=folder if arguments.random_model else MODEL)
            shape = replace(shape, groups=arguments.groups or shape.groups)
            print(
                f"{name}: {shape.groups} x {GROUP} episodes of {shape.prompt} + {shape.completion} tokens", flush=True
            )
            compare(shape, arguments)


if __name__ == "__main__":
    main()
