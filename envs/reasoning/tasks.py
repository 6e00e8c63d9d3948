"""A generator's tasks, made once and kept in the cache. Stored runs depend on these seeds and splits."""

import json
import logging
import warnings
from collections import Counter
from dataclasses import asdict
from typing import Any

from grpoctl import Context, Split, Task, content_id

from ..swe.cache import made_once
from .generators import Generator
from .library import LibraryError, library
from .review import installed, may_be_graded, needs_sandbox

BATCH = 100

log = logging.getLogger(__name__)


def catalogue(context: Context) -> Any:
    """Each generator's category, arguments and count of levels."""
    file = context.cache / "reasoning-gym" / f"{installed()}.json"
    made_once(file, lambda: json.dumps(library(context, needs_sandbox("")).call("catalogue")))
    return json.loads(file.read_text(encoding="utf-8"))


def split_of(task: Task) -> Split:
    """By the question alone, so that a repeat stays in its split under any seed, level, size or list of generators."""
    held_out: dict[int, Split] = {0: "test", 1: "val"}
    return held_out.get(int(task.id, 16) % 10, "train")


def generated(context: Context, generator: Generator, seed: int, count: int) -> list[Task]:
    """The tasks among `count` items. It raises LibraryError where most are of no use."""
    file = context.cache / "reasoning-gym" / f"{content_id(installed(), asdict(generator), seed, count)}.json"
    made_once(file, lambda: json.dumps(_items(context, generator, seed, count)))
    items = json.loads(file.read_text(encoding="utf-8"))
    if faults := Counter(item for item in items if isinstance(item, str)):
        said = f"{faults.total()} of its {count} items are of no use, mostly as {faults.most_common(1)[0][0]}"
        if faults.total() > count / 2:
            raise LibraryError(said)
        warnings.warn(f"reasoning-gym's {generator}: {said}. They are left out.", stacklevel=1)
    return [_task(generator, item) for item in items if not isinstance(item, str)]


def _items(context: Context, generator: Generator, seed: int, count: int) -> list[Any]:
    log.info(f"Making {count} tasks of {generator}.")
    items: list[Any] = []
    for start in range(0, count, BATCH):
        # The library seeds an item with the seed plus its index, so seeds 0 and 1 would share all items but one.
        first = int(content_id(generator.name, generator.level, seed, start), 16) % 2**31
        process = library(context, needs_sandbox(generator.name))
        batch = process.call("generate", asdict(generator), first, min(BATCH, count - start))
        if batch is None:
            raise LibraryError("an item took more processor time or memory than it may")
        items += batch
    odd = "its solution is not in the form that grpoctl lets its grader see"
    return [item if isinstance(item, str) or may_be_graded(generator.name, item["answer"]) else odd for item in items]


def _task(generator: Generator, entry: dict[str, Any]) -> Task:
    name = content_id(entry["question"].split())
    data = {**entry, "generator": asdict(generator)}
    return Task(name, data, difficulty=generator.level, scenario=generator.name, source=f"{generator.name} {name}")
