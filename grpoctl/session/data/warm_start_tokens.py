"""What a warm start learns from, and its tokens as the rollout engine would have shown and sampled them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from ...core.episode import Episode, Turn
from ...core.errors import UsageError
from ...core.messages import PREFILL, QUOTED, Message, split_prefill, tagged
from ...core.progress import log
from ...core.task import Task
from ...models.network import Row
from ...rollout.chat import Chat, Cue
from ...rollout.tools import after_opening, named, read_plain, tools_of


@dataclass(frozen=True)
class Demonstration:
    """An episode to imitate, or a chosen and a rejected one. Text in their place is a document, without a chat."""

    source: str
    sides: tuple[Episode, ...] | tuple[str, ...]


def transcript(prompt: Sequence[Message], completion: Sequence[Message]) -> Episode:
    return Episode(Task(""), messages=(*prompt, *completion), prompt_messages=len(prompt))


def tokenised(demonstration: Demonstration, chat: Chat) -> list[list[Row]]:
    """Each side's contexts, with the positions that carry loss."""
    if episodes := [side for side in demonstration.sides if isinstance(side, Episode)]:
        try:
            return [list(with_tokens(episode, chat).contexts()) for episode in episodes]
        except UsageError as error:
            raise UsageError(f"{demonstration.source}: {error}") from error
    documents = [_document(str(side), chat) for side in demonstration.sides]
    differing = (place for place, tokens in enumerate(zip(*documents, strict=False)) if len(set(tokens)) > 1)
    start = max(1, next(differing, 1))  # A pair's prompt is what its sides begin with.
    return [[(ids, range(start, len(ids)))] for ids in documents]


def with_tokens(episode: Episode, chat: Chat) -> Episode:
    """One that has only text gets the turns in which the model would have written it, without log-probs."""
    return episode if episode.turns else replace(episode, turns=_turns(episode, chat))


def _document(text: str, chat: Chat) -> list[int]:
    ids = chat.ids(text)
    end = chat.tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _turns(episode: Episode, chat: Chat) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    start, replies, cue, tools = 0, _replies(episode), None, False
    for place in replies:
        restart = max((at for at in (0, *episode.restarts) if start <= at < place), default=None)
        shown = [*episode.messages[start if restart is None else restart : place]]
        if restart is None:
            shown = named(shown, read_plain(tagged(episode.messages[start - 1])))
            ask = partial(chat.continuation, turns[-1].reply_ids, shown, cue)
        else:
            ask, tools = partial(chat.opening, shown), bool(tools_of(shown))
        cue, text = _after_cue(episode.messages[place], ask, own=bool(split_prefill(shown)[1]))
        cut_off = place == replies[-1] and episode.outcome == "max_tokens"
        reply = _reply(text, chat, cut_off, tools)
        turns.append(Turn(tuple(cue.ids), reply, (), restart is not None))
        start = place + 1
    return tuple(turns)


def _after_cue(reply: Message, ask: Callable[[bool], Cue], own: bool) -> tuple[Cue, str]:
    """The cue for a reply, and the reply's text that follows it. A prompt's `own` prefill need not be repeated."""
    cue = ask(True)
    text = after_opening(tagged(reply), cue.text)
    if text.startswith(cue.prefill):
        return cue, text.removeprefix(cue.prefill)
    if own:
        return cue, reply.content.removeprefix(cue.prefill)
    log.warning("Replies that do not begin with --prefill are learned whole, without it.")
    return ask(False), text


def _replies(episode: Episode) -> list[int]:
    """The places of the policy's own messages. A restart's prompt may quote earlier ones, which are not replies."""
    messages, replies = episode.messages, []
    for start, stop in zip((episode.prompt_messages, *episode.restarts), (*episode.restarts, None), strict=True):
        places = [place for place in range(len(messages))[start:stop] if messages[place].role == "assistant"]
        places = [place for place in places if not any(map(messages[place].extra.get, (PREFILL, QUOTED)))]
        while start in episode.restarts and places[1:] and messages[places[0]] in messages[:start]:
            del places[0]
        replies += places
    return replies


def _reply(text: str, chat: Chat, cut_off: bool, tools: bool) -> tuple[int, ...]:
    end = (chat.end_of_calls(text) if tools else None) or _end_of_turn(chat)
    text = text.encode(errors="replace").decode().removesuffix(chat.tokenizer.decode([end]))
    if chat.stop and any(string in text for string in chat.stop.strings):
        log.warning("Replies that hold a --stop string are learned whole, but sampling will stop there.")
    ids = chat.written(text, tools)
    return tuple(ids) if cut_off else (*ids, end)


@cache
def _end_of_turn(chat: Chat) -> int:
    """The token with which the template closes a reply, if that stops sampling; else one that does."""
    closing = chat.continuation([-1], [Message("user", "?")]).ids[:2]  # After a reply that did not close itself.
    for token in (*closing, chat.tokenizer.eos_token_id, *sorted(chat.stop_ids)):
        if token in chat.stop_ids:
            return int(token)
    raise UsageError("The model has no token that ends a reply. Give a --chat-template that closes turns with one.")
