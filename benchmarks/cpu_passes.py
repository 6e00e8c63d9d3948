"""Times whole training steps with each CPU pass taken out alone, and against another checkout of grpoctl.

Each shape is one run in one process, which changes its variant between steps. The other checkout's run is a second
process, and only one of the two works at a time. Prefixes are shared throughout.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workload import ENVIRONMENT, SHAPES, Shape, texts

ALL_SHAPES = SHAPES | {"tiny": Shape(48, 4, 1)}
OURS, OTHER = "all", "other"
PASSES = ("llama", "linears", "packed")
# Only `linears` calls `packed`, so that goes with it.
GOES_WITH = {"linears": {"packed"}}


def plain_linears(layers: list[Any]) -> Callable[[Any], Any]:
    """What would stand in for `concatenated`: PEFT's own layers."""
    import torch

    return (lambda x: torch.cat([layer(x) for layer in layers], -1)) if len(layers) > 1 else layers[0]


@contextmanager
def without(name: str, chosen: str | None) -> Iterator[None]:
    """Take one pass out of the loaded model, and check on leaving that just the others ran.

    The passes are chosen anew, and so checked and packed, unless they were last `chosen` for the same variant.
    """
    from grpoctl.models.cpu import choice, linears, llama, packed
    from grpoctl.models.network import Network

    ran: set[str] = set()

    def watched(label: str, owner: type, method: str) -> Any:
        function = getattr(owner, method)
        return patch.object(owner, method, lambda *arguments: ran.add(label) or function(*arguments))

    removals = {
        "llama": [patch.object(choice, "llama_forward", lambda _: None)],
        "linears": [patch.object(choice, "fuse", lambda _: None), patch.object(llama, "concatenated", plain_linears)],
        "packed": [patch.object(linears, "can_pack", lambda: False)],
    }
    watches = [
        watched("llama", llama.LlamaForward, "__call__"),
        watched("linears", linears.FusedLinear, "compute"),
        watched("packed", packed.Packed, "matmul"),
    ]
    (network,) = (one for one in gc.get_objects() if type(one) is Network)
    with ExitStack() as patches:
        for change in [*removals.get(name, []), *watches]:
            patches.enter_context(change)
        if name != chosen:
            linears.unfuse(network.model)
            network.cpu_forward = choice.choose_passes(network.model, True, network._probe_logits)
            gc.collect()
        ran.clear()
        yield
    expected = set(PASSES) - {name} - GOES_WITH.get(name, set())
    assert network.shares_prefixes and ran == expected, f"{sorted(ran)} ran, and not {sorted(expected)}"


def child(shape: str, steps: str, folder: str) -> None:
    """Train, taking a step for each variant named on stdin, and answering with its seconds."""
    import our_side

    answers, sys.stdout = sys.stdout, sys.stderr

    def stepping() -> Iterator[None]:
        print(Path(our_side.grpoctl.__file__).parents[1], file=answers, flush=True)
        chosen = OURS
        for name in map(str.strip, sys.stdin):
            with ExitStack() if name == OTHER else without(name, chosen):
                began = time.perf_counter()
                yield
                seconds, chosen = time.perf_counter() - began, name
            print(seconds, file=answers, flush=True)

    turns = stepping()
    our_side.train(ALL_SHAPES[shape], int(steps), Path(folder), lambda: next(turns, None))


@contextmanager
def trainer(python: str, shape: str, steps: int) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "texts.json").write_text(json.dumps(texts(ALL_SHAPES[shape], steps)))
        command = [python, __file__, "--child", shape, str(steps), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            except BaseException:
                process.kill()
                raise


def answer(process: Any, question: str | None = None) -> str:
    if question:
        print(question, file=process.stdin, flush=True)
    return str(process.stdout.readline()).strip() or sys.exit("A run failed. Its error is above.")


def measure(shape: str, arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Each variant's seconds. A round is a step of each, and the two checkouts take turns to go first."""
    counts = dict.fromkeys(arguments.without, arguments.steps)
    pairs = arguments.pairs if arguments.against else 0
    order = []
    for turn in range(max(pairs, arguments.steps if counts else 0)):
        order += [OURS, OTHER][:: -1 if turn % 2 else 1] if turn < pairs else [OURS]
        order += [name for name, count in counts.items() if turn < count]
    warm_up = [] if arguments.no_warm_up else [name for name in (OURS, OTHER) if name in order]
    others = (warm_up + order).count(OTHER)
    seconds = defaultdict(list)
    with ExitStack() as stack:
        ours = stack.enter_context(trainer(sys.executable, shape, len(warm_up + order) - others))
        other = stack.enter_context(trainer(arguments.against, shape, others)) if others else None
        checkouts = [answer(process) for process in (ours, other) if process]
        print(f"{shape}: {' against '.join(checkouts)}", file=sys.stderr)
        for place, name in enumerate(warm_up + order):
            taken = float(answer(other if name == OTHER else ours, name))
            print(f"  {name:8} {taken:6.2f} s" + " (warm-up)" * (place < len(warm_up)), file=sys.stderr)
            seconds[name] += [taken] * (place >= len(warm_up))
    return seconds


def cells(seconds: dict[str, list[float]], removed: list[str]) -> dict[str, str]:
    """A shape's row, by heading: each median, and its ratio to the median with all passes."""
    median = {name: statistics.median(values) for name, values in seconds.items()}
    row = {"all passes": f"{median[OURS]:.1f} s"}
    row |= {f"without `{name}`": f"{median[name]:.1f} s ({median[name] / median[OURS]:.2f})" for name in removed}
    for outer, (inner,) in GOES_WITH.items():
        if {outer, inner} <= set(removed):
            row[f"`{outer}` beyond `{inner}`"] = f"{median[outer] / median[inner]:.2f}"
    if OTHER in median:
        row |= {"other checkout": f"{median[OTHER]:.1f} s", "this over other": f"{median[OURS] / median[OTHER]:.2f}"}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=ALL_SHAPES, default=list(SHAPES))
    parser.add_argument("--without", nargs="*", choices=PASSES, default=list(PASSES), help="the passes to take out")
    parser.add_argument("--steps", type=int, default=2, help="timed steps without each pass")
    parser.add_argument("--against", metavar="PYTHON", help="another checkout's interpreter")
    parser.add_argument("--pairs", type=int, default=3, help="timed steps of each checkout")
    parser.add_argument("--no-warm-up", action="store_true", help="time the first step too, for the median to drop")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(*arguments.child)
        return
    if not (arguments.without or arguments.against):
        parser.error("there is nothing to compare: name a pass after --without, or give --against")
    os.environ.update(ENVIRONMENT | dict(os.environ))
    for place, shape in enumerate(arguments.shapes):
        row = {"shape": f"`{shape}`"} | cells(measure(shape, arguments), arguments.without)
        if not place:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
