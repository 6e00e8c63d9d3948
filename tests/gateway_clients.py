"""The makers' SDKs as agents use them, one class for each dialect, and a scripted responder for them to reach.

Each client keeps its conversation in the dialect's own form, and sends back the SDK's reply objects as they came.
"""

import functools
import json
import ssl

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from grpoctl.rollout.gateway.request import ChatReply, Refused, ToolCall

KEY = "key-of-the-episode"


class Script:
    """Answers each request with the next list of `turns`, raising any exception in it."""

    def __init__(self):
        self.turns, self.requests = [], []

    def authorise(self, key):
        if key != KEY:
            raise Refused("This key is unknown or spent.", 401)
        return self.respond

    async def respond(self, request):
        self.requests.append(request)
        for item in self.turns.pop(0):
            if isinstance(item, BaseException):
                raise item
            yield item


@functools.cache
def _options(sdk):
    """Every client would otherwise load the system's certificates, and obey its proxy."""
    http = sdk.DefaultHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), trust_env=False)
    return {"http_client": http, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}


class Client:
    """`tools` are dicts of name, description and parameters. `ask` gives the reply as a ChatReply."""

    sdk = openai

    def __init__(self, url, key=KEY, system=None, tools=(), **options):
        self.system, self.tools, self.history = system, tools, []
        self.api = self.connect(url, api_key=key, **_options(self.sdk) | options)

    def connect(self, url, **options):
        return openai.OpenAI(base_url=f"{url}/v1", **options)

    def say(self, text):
        self.history.append({"role": "user", "content": text})
        return self


class Chat(Client):
    path = "/v1/chat/completions"

    def ask(self, stream=False, **fields):
        system = [{"role": "system", "content": self.system}] if self.system else []
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        fields = {"model": "m", "messages": system + self.history, "tools": tools, "max_tokens": 99} | fields
        if stream:
            state = ChatCompletionStreamState()
            for chunk in self.api.chat.completions.create(
                **fields, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            done = state.current_completion_snapshot
        else:
            done = self.api.chat.completions.create(**fields)
        said = done.choices[0].message
        self.history.append(said.model_dump())
        calls = [ToolCall(c.id, c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls or ()]
        cut_off = done.choices[0].finish_reason == "length"
        assert cut_off or done.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        usage = done.usage.prompt_tokens, done.usage.completion_tokens
        return ChatReply(said.content or "", getattr(said, "reasoning_content", ""), calls, None, cut_off, *usage)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results]


class Responses(Client):
    path = "/v1/responses"

    def ask(self, stream=False, **fields):
        tools = [{"type": "function", **tool} for tool in self.tools]
        given = {"input": self.history, "instructions": self.system, "tools": tools, "max_output_tokens": 99}
        fields = {"model": "m"} | given | fields
        if stream:
            with self.api.responses.stream(**fields) as events:
                *_, last = events
            done = last.response
        else:
            done = self.api.responses.create(**fields)
        self.history += done.output
        thought = "".join(part.text for item in done.output if item.type == "reasoning" for part in item.content)
        calls = [ToolCall(c.call_id, c.name, json.loads(c.arguments)) for c in done.output if c.type == "function_call"]
        usage = done.usage.input_tokens, done.usage.output_tokens
        return ChatReply(done.output_text, thought, calls, None, done.status == "incomplete", *usage)

    def answer(self, results):
        self.history += [{"type": "function_call_output", "call_id": call.id, "output": text} for call, text in results]


class Messages(Client):
    path = "/v1/messages"
    sdk = anthropic

    def connect(self, url, **options):
        return anthropic.Anthropic(base_url=url, **options)

    def ask(self, stream=False, **fields):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        given = {"messages": self.history, "system": self.system or anthropic.omit, "tools": tools, "max_tokens": 99}
        fields = {"model": "m"} | given | fields
        if stream:
            with self.api.messages.stream(**fields) as events:
                done = events.get_final_message()
        else:
            done = self.api.messages.create(**fields)
        self.history.append({"role": "assistant", "content": done.content})
        text = "".join(block.text for block in done.content if block.type == "text")
        thought = "".join(block.thinking for block in done.content if block.type == "thinking")
        calls = [ToolCall(block.id, block.name, block.input) for block in done.content if block.type == "tool_use"]
        cut_off = done.stop_reason == "max_tokens"
        ended = "tool_use" if calls else "stop_sequence" if done.stop_sequence else "end_turn"
        assert cut_off or done.stop_reason == ended
        usage = done.usage.input_tokens, done.usage.output_tokens
        return ChatReply(text, thought, calls, done.stop_sequence, cut_off, *usage)

    def answer(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        self.history.append({"role": "user", "content": blocks})


CLIENTS = [Chat, Responses, Messages]
