"""Answering a request as it asks to be sampled, with no episode behind it."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from ...core.seeds import derive_seed
from ...core.settings import RolloutSettings
from ..gateway.history import History
from ..gateway.replies import Draft
from ..gateway.request import ChatReply, ChatRequest, Delta, Refused
from ..players import Model
from ..samplers.sampler import Decoding
from .batcher import Batcher
from .deltas import Stream, call_marks

REMEMBERED_REPLIES = 1024
STREAM_SECONDS = 0.02
# A temperature or a top-p below this means greedy. The logits would overflow, and fail the whole batch.
GREEDY_BELOW = 1e-5


class LiveResponder:
    """A `Responder`, for one event loop at a time. The model's decoding and length are for requests that name none."""

    def __init__(self, model: Model, system: str | None, batcher: Batcher) -> None:
        self._model, self._batcher = model, batcher
        self._history = History(system, REMEMBERED_REPLIES)

    async def __call__(self, request: ChatRequest) -> AsyncGenerator[Delta | ChatReply, None]:
        chat, question = self._model.chat, self._history.place(request)
        decoding = _asked(self._model.decoding, request.sampling)
        model = replace(self._model, decoding=decoding, max_new_tokens=request.max_tokens or self._model.max_new_tokens)
        given = request.sampling.get("seed")
        seed = secrets.randbits(63) if given is None else derive_seed(given, len(request.messages))
        draft = await asyncio.to_thread(Draft, model, question, seed, object())
        marks = call_marks(await asyncio.to_thread(chat.call_opening, None)) if request.tools else ()
        stop = draft.sampling.decoding.stop
        stream, seen = Stream(draft.cue.prefill, question.prefill, stop.strings if stop else (), marks), 0

        sampled = asyncio.wrap_future(self._batcher.submit(draft.sampling))
        try:
            while not (await asyncio.wait([sampled], timeout=STREAM_SECONDS if request.stream else None))[0]:
                if len(ids := draft.sampling.ids[:]) > seen:
                    seen = len(ids)
                    for delta in stream.more(chat.reply(draft.cue, ids)):
                        yield delta
            sampled.result()
        finally:
            sampled.cancel()

        exchange = await asyncio.to_thread(draft.finish)
        exchange = replace(exchange, reply=stream.completed(exchange.reply))
        self._history.add(question, exchange)
        yield exchange.reply


def _asked(usual: Decoding, sampling: Mapping[str, Any]) -> Decoding:
    given = {key: value for key, value in sampling.items() if key != "seed"}
    if given.get("top_k") == -1:  # As vLLM's clients turn it off.
        given["top_k"] = 0
    if any(0 <= given.get(key, 1) < GREEDY_BELOW for key in ("temperature", "top_p")):
        given |= {"temperature": 0.0, "top_p": 1.0}
    try:
        RolloutSettings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise Refused(f"{name} cannot be {first['input']!r}: {first['msg']}.", param=name) from error
    return replace(usual, **given)
