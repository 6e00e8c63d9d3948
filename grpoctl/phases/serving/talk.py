"""A conversation with one policy, for `chat`."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from ...core.messages import Message
from ...rollout.gateway.request import ChatReply, ChatRequest, Delta, Responder


class Talk:
    def __init__(self, name: str, responder: Responder) -> None:
        self.name, self._responder = name, responder
        self.history: list[Message] = []

    def answer(self, text: str, seed: int, show: Callable[[Delta], None]) -> ChatReply | None:
        """Pass the reply to `show` as it comes. None: Ctrl-C ended it, and the history has what was shown by then.

        A message that is `Refused` stays out of the history.
        """
        asked = [*self.history, Message("user", text)]
        thought, said, reply = "", "", None

        async def listen() -> None:
            nonlocal thought, said, reply
            async with aclosing(self._responder(ChatRequest(asked, sampling={"seed": seed}, stream=True))) as items:
                async for item in items:
                    if isinstance(item, ChatReply):
                        show(Delta(item.thought.removeprefix(thought), thinking=True))
                        show(Delta(item.text.removeprefix(said)))
                        thought, said, reply = item.thought, item.text, item
                    else:
                        show(item)
                        thought, said = (thought + item.text, said) if item.thinking else (thought, said + item.text)

        with suppress(KeyboardInterrupt):
            asyncio.run(listen())
        self.history = [*asked, Message("assistant", said, {"reasoning_content": thought} if thought else {})]
        return reply
