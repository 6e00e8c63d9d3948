"""A run's sources of tasks. A plain run has one, whose name is None, and a mixture has two or more."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from .errors import RunError, UsageError
from .progress import log

if TYPE_CHECKING:
    from .settings import Settings

T = TypeVar("T")

Name = str | None

RUN_WIDE = (
    *("rollout.policy", "rollout.split", "rollout.max_context", "reward.shuffle", "teacher.weight"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.min_p"),
    *("eval.eval_steps", "eval.temperature", "eval.num_generations", "eval.passes"),
)
"""The settings in a source's sections that are the same for all sources."""


def sources_of(settings: "Settings") -> dict[Name, "Settings"]:
    """The settings that each source would have in a run of its own."""
    return {
        name: settings.model_copy(update={"mix": {}} | {key: part for key, part in source if key != "weight"})
        for name, source in settings.mix.items()
    } or {None: settings}


def shares(settings: "Settings") -> dict[Name, float]:
    """Each source's share of training. They add up to 1."""
    total = sum(source.weight for source in settings.mix.values())
    return {name: source.weight / total for name, source in settings.mix.items()} or {None: 1.0}


def longest_source(settings: "Settings") -> "Settings":
    """The settings of the source whose episodes may be longest."""
    return max(sources_of(settings).values(), key=lambda own: own.rollout.max_turns * own.rollout.max_new_tokens)


def by_source(items: Iterable[T], name_of: Callable[[T], Name]) -> dict[Name, list[T]]:
    found: dict[Name, list[T]] = {}
    for item in items:
        found.setdefault(name_of(item), []).append(item)
    return found


def key_of(name: Name, key: str) -> str:
    """The key under which a run keeps a hash, a pin or a note of one source."""
    return f"{name}/{key}" if name else key


def split_key(key: str) -> tuple[Name, str]:
    """Undo `key_of`. A slash after the colon of KIND:NAME belongs to that name."""
    name, slash, own = key.partition("/")
    return (name, own) if slash and ":" not in name else (None, key)


def keys_of(table: Mapping[str, T], name: Name) -> dict[str, T]:
    """What a table holds of the whole run and of one source, keyed as in a plain run."""
    split = {key: split_key(key) for key in table}
    return {own: table[key] for key, (source, own) in split.items() if source in (None, name)}


def metric_prefix(name: Name) -> str:
    return f"source/{name}/" if name else ""


def metrics_of(metrics: Mapping[str, T], name: Name) -> dict[str, T]:
    """One source's metrics, named as in a plain run."""
    prefix = metric_prefix(name)
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def about_source(name: Name, text: str) -> str:
    return text if name is None or text.startswith(f"Source {name}: ") else f"Source {name}: {text}"


@contextmanager
def naming(name: Name) -> Iterator[None]:
    """Say which source the messages, refusals and failures within the block are about."""

    def named(record: logging.LogRecord) -> bool:
        record.msg = about_source(name, record.msg)
        return True

    log.addFilter(named)
    try:
        yield
    except (UsageError, RunError) as error:
        error.args = (about_source(name, str(error)),)
        raise
    finally:
        log.removeFilter(named)
