"""Stored token ids as text, with the tokens that the policy sampled set apart."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ..core.episode import Episode
from ..core.errors import UsageError
from ..core.progress import log
from ..core.seeds import content_id
from ..registry.runs import Run

Span = dict[str, Any]
Decode = Callable[[list[int]], str]

NEW_CONTEXT = "\n\n[a new context begins]\n\n"


def marked_tokens(run: Run, episodes: Sequence[Episode]) -> list[list[Span] | None]:
    """Each episode as spans of `text`, special tokens included. The `trained` ones are those that can carry loss.

    None for an episode without tokens, and for all where the run's tokenizer cannot be had. No weights are loaded.
    """
    decode = _decoder(run) if any(episode.turns for episode in episodes) else None
    return [_spans(episode, decode) if decode and episode.turns else None for episode in episodes]


def _decoder(run: Run) -> Decode | None:
    from ..core.layers import build, flatten
    from ..models.base import describe_base

    try:
        tokenizer = describe_base(build(flatten(run.settings)).model).tokenizer
    except (UsageError, OSError) as error:
        log.warning(f"The tokens of {run.name} cannot be shown. {str(error).splitlines()[0]}")
        return None
    if run.provenance.get("pins", {}).get("the tokenizer") not in (None, content_id(tokenizer.get_vocab())):
        log.warning(f"The tokens of {run.name} cannot be shown, because its tokenizer has changed since.")
        return None
    return lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _spans(episode: Episode, decode: Decode) -> list[Span]:
    spans: list[Span] = []
    for ids, sampled in episode.contexts():
        if spans:
            spans.append({"text": NEW_CONTEXT, "trained": False})
        for trained, places in groupby(range(len(ids)), set(sampled).__contains__):
            spans.append({"text": decode([ids[place] for place in places]), "trained": trained})
    return spans
