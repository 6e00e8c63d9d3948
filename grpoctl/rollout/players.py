"""Who replies in an episode: a model, with its token bookkeeping, or a script."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from ..core.env import Env
from ..core.episode import Turn
from ..core.errors import UsageError, unknown
from ..core.images import with_paths
from ..core.messages import CALLS, Message, split_prefill, tagged, unmarked
from ..core.seeds import derive_seed
from ..core.settings import RolloutSettings
from ..inputs.code.plugins import find_function, is_users
from .samplers.sampler import Decoding, Request, Sampler, cut_at
from .tools import Tools, named, read_plain, tools_of

if TYPE_CHECKING:
    from .chat import Chat, Cue


@dataclass(frozen=True)
class Reply:
    text: str
    turn: Turn | None = None
    cut_off: bool = False
    parsed: Message | None = None  # With its tool calls set apart, by a player that has its own format for them.
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def message(self) -> Message:
        """The reply as it is stored, with any tool calls that grading, having no tokenizer, could not read from it."""
        message = Message("assistant", self.text, self.extra)
        calls = self.parsed.extra["tool_calls"] if self.parsed else None
        if calls is not None and calls != read_plain(tagged(message)).extra["tool_calls"]:
            return replace(message, extra={**message.extra, CALLS: calls})
        return message


class Player(Protocol):
    def reply(self, shown: Sequence[Message], restart: bool) -> Reply | None:
        """Answer the messages shown since the last reply, or since `restart`. None: they overflow the context."""


@dataclass(frozen=True)
class Model:
    """A policy that samples tokens, and how it is to sample them."""

    chat: "Chat"
    sampler: Sampler
    decoding: Decoding
    max_new_tokens: int


def model_for(chat: "Chat", sampler: Sampler, settings: RolloutSettings, temperature: float) -> Model:
    stop_ids = frozenset() if settings.ignore_eos else chat.stop_ids
    decoding = Decoding(temperature, settings.top_p, settings.top_k, stop_ids, settings.min_p, chat.stop)
    return Model(chat, sampler, decoding, settings.max_new_tokens)


Script = Callable[[Env, Sequence[Message]], Reply | None]
"""A policy that gives text without tokens. None: the messages overflow its context."""


class ModelPlayer:
    def __init__(self, model: Model, seed: int, sample: Callable[[Request], None]) -> None:
        self._model, self._seed, self._sample = model, seed, sample
        self._stream = object()
        self._context: list[int] = []
        self._turns = 0
        self._tools: Tools = ()
        self._cue: Cue | None = None
        self._parsed: Message | None = None

    def reply(self, shown: Sequence[Message], restart: bool) -> Reply | None:
        chat = self._model.chat
        if restart:
            self._stream, self._context, self._tools = object(), [], tools_of(shown)
        else:
            shown = named(shown, self._parsed)
        self._cue = cue = chat.opening(shown) if restart else chat.continuation(self._context, shown, self._cue)
        self._context += cue.ids
        room = min(self._model.max_new_tokens, chat.max_context - len(self._context))
        if room < 1:
            return None
        self._turns += 1
        seed = derive_seed(self._seed, self._turns)
        request = Request(self._stream, tuple(self._context), room, seed, self._model.decoding)
        self._sample(request)
        self._context += request.ids
        turn = Turn(tuple(cue.ids), tuple(request.ids), tuple(request.logprobs), restart)
        self._parsed = parsed = chat.parsed(cue, request.ids, self._tools) if self._tools else None
        message = chat.reply(cue, request.ids)
        return Reply(message.content, turn, not request.stopped, parsed, message.extra)


class ScriptedPlayer:
    """Replies by a script. It sees a prefill as the last message, and may go on from it or write the whole reply."""

    def __init__(self, script: Callable[[Sequence[Message]], Reply | None], stop: Sequence[str] = ()) -> None:
        self._script, self._stop = script, stop
        self._context: list[Message] = []

    def reply(self, shown: Sequence[Message], restart: bool) -> Reply | None:
        self._context = [*([] if restart else self._context), *shown]
        if (reply := self._script(self._context)) is None:
            return None
        before, prefill = split_prefill(self._context)
        text = prefill + cut_at(reply.text.removeprefix(prefill), self._stop)
        self._context = [*before, Message("assistant", text)]
        return replace(reply, text=text)


def find_script(name: str, env_class: type[Env]) -> Script:
    """The policy that `--policy` names."""
    if name == "expert":
        if env_class.expert is Env.expert:
            raise UsageError(f"{env_class.__name__} has no expert. Define expert(), or use --policy FILE.py:FUNCTION.")
        return lambda env, _: _said(env.expert())
    known = {"noop": lambda _: "", **env_class.policies}
    if name not in known and not is_users(name):
        raise unknown("policy", name, [*known, "expert", "FILE.py:FUNCTION", "openai:MODEL"])
    function = known.get(name) or find_function(name)
    return lambda _, messages: _said(function([with_paths(unmarked(message.to_dict())) for message in messages]))


def _said(text: object) -> Reply:
    if not isinstance(text, str):
        raise TypeError(f"a scripted policy must return a string, not {text!r:.100}")
    return Reply(text)
