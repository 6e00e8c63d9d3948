"""Stored token ids as text, with the tokens that the policy sampled set apart."""

import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..core.episode import Episode
from ..core.errors import UsageError
from ..core.images import decoded
from ..core.progress import log
from ..core.scrubbing import SCRUBBED
from ..core.seeds import content_id
from ..registry.home import Home, open_home
from ..registry.runs import Run
from .origins.references import resolve

if TYPE_CHECKING:
    from ..models.base import Base

Span = dict[str, Any]
Decode = Callable[[list[int]], str]
Decoder = Callable[[Run], Decode | None]

NEW_CONTEXT = "\n\n[a new context begins]\n\n"


def marked_tokens(run: Run, episodes: Sequence[Episode], decoder: Decoder | None = None) -> list[list[Span] | None]:
    """Each episode as spans of `text`, special tokens included. The `trained` ones are those that can carry loss.

    None for an episode without tokens or with a secret, and for all where the run's tokenizer cannot be had.
    No weights are loaded.
    """
    decode = (decoder or _decoder)(run) if any(episode.turns for episode in episodes) else None
    return [_spans(episode, decode) if decode and _may_be_shown(episode) else None for episode in episodes]


def remembering_decoder() -> Decoder:
    """For a process that shows tokens again and again: it loads each run's tokenizer once."""
    known: dict[str, Decode | None] = {}
    loading = threading.Lock()

    def decoder(run: Run) -> Decode | None:
        with loading:
            known[run.owner] = known.get(run.owner) or _decoder(run)
        return known[run.owner]

    return decoder


def _may_be_shown(episode: Episode) -> bool:
    if had_secret := episode.turns and any(SCRUBBED in str(message.to_dict()) for message in episode.messages):
        log.info("The tokens of episodes whose messages held a secret are not shown, since they still spell it.")
    return bool(episode.turns) and not had_secret


def base_of(home: Home, run: Run) -> "Base":
    """Describe a run's base with the tokens that its adapter adds, unless it began without them, as in 0.1.0."""
    from ..core.layers import parse
    from ..models.base import describe_base

    base = describe_base(model := parse(run.settings).model)
    if model.adapter and _pinned(run) != content_id(base.tokenizer.get_vocab()):
        return describe_base(model, resolve(home, model.adapter).folder)
    return base


def _pinned(run: Run) -> object:
    return run.provenance.get("pins", {}).get("tokenizer")


def _decoder(run: Run) -> Decode | None:
    try:
        with open_home() as home:
            tokenizer = base_of(home, run).tokenizer
    except (UsageError, OSError) as error:
        log.warning(f"The tokens of {run.name} cannot be shown. {str(error).splitlines()[0]}")
        return None
    if _pinned(run) not in (None, content_id(tokenizer.get_vocab())):
        log.warning(f"The tokens of {run.name} cannot be shown, because its tokenizer has changed since.")
        return None
    return lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _spans(episode: Episode, decode: Decode) -> list[Span]:
    spans: list[Span] = []
    for ids, sampled in episode.contexts():
        if spans:
            spans.append({"text": NEW_CONTEXT, "trained": False})
        for trained, places in groupby(range(len(ids)), set(sampled).__contains__):
            spans.append({"text": decoded([ids[place] for place in places], decode), "trained": trained})
    return spans
