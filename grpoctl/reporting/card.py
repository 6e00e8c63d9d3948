"""The README that goes with published weights or episodes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2

from ..core.figures import interval
from .verdicts import headline


@dataclass(frozen=True)
class Place:
    """Where the card's reader finds the files: in a folder of a Hub repository or, with no `repo`, beside the card."""

    repo: str = ""
    repo_type: str = "model"
    folder: str = ""

    def __str__(self) -> str:
        prefix = "" if self.repo_type == "model" else f"{self.repo_type}s/"
        return f"{prefix}{self.repo}/{self.folder}".rstrip("/")


@dataclass(frozen=True)
class Card:
    """What a model card says. `adapter` is the adapter's configuration, and None for a whole model.

    `result` is of these weights, or None. `embeddings` counts the tokens that an adapter brings embeddings for.
    A model that `sees` images has a processor, and a class of its own.
    """

    title: str
    place: Place
    model: Mapping[str, Any]
    base_is_local: bool
    adapter: Mapping[str, Any] | None
    own_template: bool
    sees: bool = False
    own_tokenizer: bool = False
    embeddings: int | None = None
    gap: Mapping[str, float] | None = None
    gguf: Mapping[str, Any] | None = None
    kind: str | None = None
    step: int | None = None
    lineage: Sequence[Mapping[str, Any]] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    result: Mapping[str, Any] | None = None
    plots: Sequence[str] = ()
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def worse(self) -> Mapping[str, Any] | None:
        """The change from the starting policy, if its verdict is `worse`."""
        change = (self.result or {}).get("difference")
        return change if change and change["verdict"] == "worse" else None

    @property
    def worse_sources(self) -> dict[str, Mapping[str, Any]]:
        """The change on each source of a mixture whose verdict is `worse`."""
        change = (self.result or {}).get("difference") or {}
        return {name: change["by_source"][name] for name in change.get("worse_sources", ())}


def model_card(card: Card) -> str:
    return _render("card.md.jinja", vars(card) | {"worse": card.worse, "worse_sources": card.worse_sources})


def episodes_card(title: str, env: str, weights: Place, counts: Mapping[str, int]) -> str:
    """A data set's README. `counts` holds the number of episodes in each split's file."""
    return _render("episodes_card.md.jinja", {"title": title, "env": env, "weights": weights, "counts": counts})


def _render(name: str, values: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"quoted": lambda value: json.dumps(value, ensure_ascii=False), "code": _code}
    environment.globals |= {"interval": interval, "headline": headline}
    return environment.from_string((files("grpoctl.templates") / name).read_text(encoding="utf-8")).render(values)


def _code(value: object) -> str:
    """A code span that nothing in `value` can close, or break a table with."""
    text = " ".join(str(value).split()).replace("|", r"\|")
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"
