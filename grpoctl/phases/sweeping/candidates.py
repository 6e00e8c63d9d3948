"""From `--try` to each candidate's settings. Whatever can be refused without the tasks is refused here."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from ...core.errors import UsageError
from ...core.figures import setting
from ...core.layers import Layer, flatten, plain_key, within, without
from ...core.progress import log
from ...core.settings import Settings
from ...registry.home import Home
from ...session.settings.configuration import Asked, configure
from ..training.trainability import check_grpo, check_start

Tried = Mapping[str, Sequence[Any]]

MOST = 256
# These reach validation only through the weights that training makes.
TRAINING = (
    *("train", "grpo", "lora", "curriculum", "teacher", "distill.weight", "reward.shuffle"),
    *("rollout.num_generations", "rollout.temperature"),
)
# These also steer validation, unless it is greedy.
SAMPLING = ("run.seed", "rollout.top_p", "rollout.top_k", "rollout.min_p")
LENGTH = ("train.steps", "train.num_train_epochs")
EXAMPLE = "--try train.learning_rate=3e-5,1e-4,3e-4"


class Candidate(TypedDict):
    """The values `tried`, and all the `settings` in which it differs from the sweep: a default may follow from them."""

    tried: Layer
    settings: Layer


def plan(home: Home, asked: Asked, tried: Tried) -> tuple[Settings, list[Candidate]]:
    """The settings that the candidates share, and a candidate for each combination of the values."""
    given = flatten(asked.settings)
    _check_grid(tried)
    for key in tried.keys() & given.keys():
        log.warning(f"{key} was given more than once. --try stands above an option and --set.")
    shared, _ = configure(home, "train", replace(asked, settings=without(given, *tried)))
    if shared.train.num_train_epochs:
        raise UsageError("A sweep's rounds are counted in steps. Give --steps N in place of train.num_train_epochs.")
    for key in tried:
        _check_key(key, shared)
    common = flatten(shared.model_dump())
    candidates: list[Candidate] = []
    for values in itertools.product(*tried.values()):
        chosen = dict(zip(tried, values, strict=True))
        settings, start = configure(home, "train", replace(asked, settings=given | chosen))
        check_start(settings, start)
        check_grpo(settings)
        own = flatten(settings.model_dump())
        differing = {key: value for key, value in own.items() if value != common.get(key)}
        # Of a mixture, some settings stand only in its sources.
        candidate = Candidate(tried=chosen | within(own, *tried), settings=differing)
        if any(other["settings"] == differing for other in candidates):
            raise UsageError(f"Two candidates are the same, with {label(candidate['tried'])}. Give each value once.")
        candidates.append(candidate)
    return shared, candidates


def label(tried: Layer) -> str:
    return " ".join(f"{key}={setting(value)}" for key, value in tried.items())


def _check_grid(tried: Tried) -> None:
    if empty := [key for key, values in tried.items() if not values or "" in values]:
        raise UsageError(f"--try {empty[0]} has an empty value. Put one comma between values, as in {EXAMPLE}")
    flatten({key: values[0] for key, values in tried.items()})  # It refuses an unknown key.
    if (count := math.prod(map(len, tried.values()))) < 2:
        raise UsageError(f"A sweep needs two candidates or more, as in {EXAMPLE}")
    if count > MOST:
        raise UsageError(f"These values make {count} candidates, and {MOST} is the limit. Try fewer at once.")


def _check_key(key: str, shared: Settings) -> None:
    layer = {plain_key(key): None}
    if within(layer, *LENGTH):
        raise UsageError(f"--try cannot vary {key}, since candidates are compared at the same step. Give --steps N.")
    if within(layer, *SAMPLING) and shared.eval.temperature:
        raise UsageError(
            f"{key} also changes how val is sampled, so the candidates' scores would not be comparable. "
            "Validate greedily: --set eval.temperature=0"
        )
    if without(layer, *TRAINING, *SAMPLING) or within(layer, "train.from_run"):
        raise UsageError(
            f"--try cannot vary {key}: for their val scores to be comparable, candidates share one start, and all "
            f"that val plays and scores with.\nIt can vary what only training reads: {', '.join(TRAINING + SAMPLING)}."
        )
