"""Provenance and results as release 0.1.0 stored them, brought up to date as they are read, and worded as then."""

import re
from collections.abc import Mapping
from typing import Any

from ..core.mixture import split_key

Result = dict[str, Any]

HASH_TABLES = ("played_with", "hashes", "pins")
"""The parts of a run's provenance that map an input's key, KIND or KIND:NAME, to its hash."""
PHRASES = {
    "env_code": "the environment's code",
    "tool_code": "the tools' code",
    "tools": "the list of tools",
    "agent_code": "the agent's code",
    "env_imports": "the code that the environment, agent or tools import",
    "policy_imports": "the code that the policy or teacher imports",
    "policy_code": "the policy's code",
    "teacher_code": "the teacher's code",
    "distill_source": "the model that it distils from",
    "start_adapter": "the starting adapter",
    "model_folder": "the model's folder",
    "data_file": "the data file",
    "eval_data_file": "the eval data file",
    "chat_template_file": "the chat template file",
    "reward_code": "the code of the reward {}",
    "reward_imports": "the code that the reward {} imports",
    "reward_weights": "the weights of the reward {}",
    "reward_globals": "the global variables of the reward {}",
    "tokenizer": "the tokenizer",
    "examples": "the examples",
    "episodes": "the episodes of {}",
    "tasks": "the {} tasks",
    "images": "the images in the {} split",
}
"""Each kind of input in words. These were its key in 0.1.0, and `show --json` keeps them: add, but never reword."""


def describe(key: str) -> str:
    """An input's key in words: `tasks:val` is "the val tasks"."""
    source, own = split_key(key)
    kind, _, name = own.partition(":")
    return PHRASES[kind].format(name) + (f" (source {source})" if source else "")


def shown_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Provenance for JSON: its tables keyed in words, and all their hashes by stable key under `inputs`."""
    tables = {name: provenance[name] for name in HASH_TABLES if name in provenance}
    worded = {name: {describe(key): value for key, value in table.items()} for name, table in tables.items()}
    return {**provenance, **worded, "inputs": {key: value for table in tables.values() for key, value in table.items()}}


def with_stable_keys(provenance: dict[str, Any]) -> dict[str, Any]:
    tables = provenance.keys() & HASH_TABLES
    return provenance | {table: {_key(text): value for text, value in provenance[table].items()} for table in tables}


def _key(text: str) -> str:
    for kind, phrase in PHRASES.items():
        if match := re.fullmatch(phrase.format("(.+)"), text):
            return ":".join([kind, *match.groups()])
    return text


def with_unscored(result: Result | None) -> Result | None:
    """Count the unscored episodes of a result. To release 0.1.0 they were no failures, and no bar to `solved`."""
    if result is None:
        return None
    sides = {side: _counted(result[side]) for side in ("start", "test") if side in result}
    present = _counted(result) | sides
    if any(figures.get("unscored") and "unscored" not in result[side] for side, figures in sides.items()):
        present["difference"] = None  # It left them out. `compare` gives the right one.
        if result.get("ended") == "solved":
            present["ended"] = "finished"
    return present


def _counted(figures: Result) -> Result:
    if "scored" not in figures or "unscored" in figures:
        return figures
    counted, rate = figures["scored"] + figures["errors"], figures["success_rate_all"]
    slices = {
        key: {name: _counted(part) for name, part in figures[key].items()}
        for key in ("by_scenario", "by_difficulty")
        if key in figures
    }
    unscored = figures["episodes"] - counted
    return (
        figures | slices | {"unscored": unscored, "success_rate_all": rate and rate * (counted / figures["episodes"])}
    )
