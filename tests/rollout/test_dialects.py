"""What each dialect reads and writes, with the makers' SDKs as the clients and their types as the judge."""

import json
import re
from dataclasses import replace

import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from gateway_clients import CLIENTS, KEY, Chat, Messages, Responses, Script
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from grpoctl.core.messages import PREFILL, Message
from grpoctl.rollout.gateway.app import DIALECTS
from grpoctl.rollout.gateway.request import ChatReply, ChatRequest, Delta, Exhausted, Refused, ToolCall
from grpoctl.rollout.gateway.server import listening

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The next high water.", "parameters": SCHEMA}
CALLS = [ToolCall("call_1", "tide", {"port": "Brést"}), ToolCall("call_2", "tide", {})]
FULL = ChatReply("Looking.", "Two ports.", CALLS, prompt_tokens=11, reply_tokens=7)
PIECES = [Delta("Two", thinking=True), Delta(" ports.", thinking=True), Delta("Look")]
HELLO = [{"role": "user", "content": "Hello"}]
LEAST = {Chat: {"messages": HELLO}, Responses: {"input": "Hello"}, Messages: {"messages": HELLO, "max_tokens": 5}}

each_client = pytest.mark.parametrize("client", CLIENTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    script = Script()
    with listening(script.authorise) as script.url:
        yield script


@pytest.fixture
def script(server):
    server.turns, server.requests = [], []
    return server


def body_of(client):
    return next(dialect.reads for dialect in DIALECTS if dialect.path == client.path)


def read(client, notices=None, **fields):
    data = json.dumps(LEAST[client] | fields).encode()
    return body_of(client).read(data, set() if notices is None else notices).request()


@each_client
@streamed_or_not
def test_a_reply_with_thinking_and_two_calls_comes_back_as_it_was_sent(script, client, stream):
    script.turns = [[*PIECES, FULL], [ChatReply("At six.")]]
    agent = client(script.url, system="Be brief.", tools=[TIDE]).say("When?")
    assert agent.ask(stream) == FULL
    agent.answer(zip(CALLS, ["06:00", ""], strict=True))
    assert agent.ask(stream).text == "At six."
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brést"}}},
        {"id": "call_2", "type": "function", "function": {"name": "tide", "arguments": {}}},
    ]
    messages = [
        Message("system", "Be brief."),
        Message("user", "When?"),
        Message("assistant", "Looking.", {"reasoning_content": "Two ports.", "tool_calls": calls}),
        Message("tool", "06:00", {"tool_call_id": "call_1", "name": "tide"}),
        Message("tool", "", {"tool_call_id": "call_2", "name": "tide"}),
    ]
    tools = [{"type": "function", "function": TIDE}]
    assert script.requests[1] == ChatRequest(messages, "m", tools, max_tokens=99, stream=stream)


texts = st.lists(
    st.sampled_from(["a", " ", "\n\n", "\r", "é", "🌊", "\u2028", '"', "\\", "data: [DONE]", "\0"]), max_size=4
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**70) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
turns = st.tuples(
    texts,
    texts,
    st.lists(st.dictionaries(texts, values, max_size=2), max_size=2),
    texts,
    st.integers(0, 3),
    st.booleans(),
)


@settings(max_examples=20)
@given(texts, st.lists(turns, min_size=2, max_size=3), st.booleans())
def test_one_conversation_is_the_same_requests_in_every_dialect(server, system, turns, stream):
    seen = []
    for client in CLIENTS:
        server.requests = []
        agent = client(server.url, system=system, tools=[TIDE]).say("Begin.")
        for number, (thought, text, arguments, answer, early, cut_off) in enumerate(turns):
            calls = [ToolCall(f"call_{number}_{index}", "tide", each) for index, each in enumerate(arguments)]
            reply = ChatReply(text, thought, calls, None, cut_off, 3, 4)
            deltas = [Delta(thought, thinking=True), *map(Delta, text[: early - 1])] if early else []
            server.turns = [[*deltas, reply]]
            assert agent.ask(stream) == reply
            agent.answer([(call, answer) for call in calls]) if calls else agent.say(answer)
        seen.append(server.requests)
        said = [message for message in server.requests[-1].messages if message.role == "assistant"]
        assert [(m.extra.get("reasoning_content", ""), m.content) for m in said] == [turn[:2] for turn in turns[:-1]]
    assert seen[0] == seen[1] == seen[2]


def sent(script, client, items, **fields):
    """The reply as it is on the wire."""
    script.turns = [items]
    http = client(script.url).api._client
    return http.post(script.url + client.path, json=LEAST[client] | fields, headers={"x-api-key": KEY})


def events_of(response):
    assert response.headers["content-type"] == "text/event-stream"
    found = [re.fullmatch(r"(?:event: (.*)\n)?data: (.*)", text).groups() for text in response.text.split("\n\n")[:-1]]
    assert all(name == json.loads(data).get("type") for name, data in found if data != "[DONE]")
    return [data for _, data in found]


TYPES = {
    Chat: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    Responses: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    Messages: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}


@each_client
def test_replies_and_events_are_strictly_of_the_sdks_types(script, client):
    whole, piece = map(TypeAdapter, TYPES[client])
    for reply in [FULL, ChatReply(""), ChatReply("", "Hm", cut_off=True), ChatReply("a", stop_string="b")]:
        assert whole.validate_json(sent(script, client, [reply]).content, strict=True).id
        for data in events_of(sent(script, client, [reply], stream=True)):
            assert data == "[DONE]" or piece.validate_json(data, strict=True)


def test_chat_completions_streams_in_its_order(script):
    *chunks, done = events_of(sent(script, Chat, [*PIECES, FULL], stream=True))
    assert done == "[DONE]"
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]  # Unasked, no chunk is of usage alone.
    assert [choice["delta"] for choice in choices[:5]] == [
        {"role": "assistant", "content": ""},
        {"reasoning_content": "Two"},
        {"reasoning_content": " ports."},
        {"content": "Look"},
        {"content": "ing."},
    ]
    assert [choice["delta"]["tool_calls"][0]["index"] for choice in choices[5:7]] == [0, 1]
    assert [choice["finish_reason"] for choice in choices] == [None] * 7 + ["tool_calls"]


def test_responses_streams_in_its_order(script):
    events = list(map(json.loads, events_of(sent(script, Responses, [*PIECES, FULL], stream=True))))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def content(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    order = ["created", "in_progress", *content("reasoning_text"), *content("output_text"), *call, *call, "completed"]
    assert [event["type"].removeprefix("response.") for event in events] == order
    assert [event["sequence_number"] for event in events] == list(range(len(order)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert all(output[event["output_index"]]["id"] == event["item_id"] for event in events if "item_id" in event)


def test_messages_streams_in_its_order(script):
    events = map(json.loads, events_of(sent(script, Messages, [*PIECES, FULL], stream=True)))

    def block(index, *deltas):
        return [(kind, index) for kind in ("content_block_start", *deltas, "content_block_stop")]

    assert [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events] == [
        ("message_start", None),
        *block(0, "thinking_delta", "thinking_delta", "signature_delta"),
        *block(1, "text_delta", "text_delta"),
        *block(2, "input_json_delta"),
        *block(3, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_the_sdks_chat_helpers_take_a_strict_tool(script):
    script.turns = [[*PIECES, FULL], [ChatReply("Done.")]]
    fields = {"model": "m", "tools": [{"type": "function", "function": TIDE | {"strict": True}}]}
    completions = Chat(script.url).api.chat.completions
    with completions.stream(messages=HELLO, **fields) as events:
        said = events.get_final_completion().choices[0].message
    assert said.tool_calls[0].function.parsed_arguments == {"port": "Brést"}
    assert completions.parse(messages=[*HELLO, said], **fields).choices[0].message.content == "Done."


@each_client
def test_thinking_after_text_is_streamed_whole(script, client):
    script.turns = [[Delta("a"), Delta("b", thinking=True), Delta("c"), ChatReply("acd", "be")]]
    reply = client(script.url).say("?").ask(stream=True)
    assert (reply.text, reply.thought) == ("acd", "be")


@streamed_or_not
def test_messages_names_the_stop_string(script, stream):
    script.turns = [[ChatReply("a", stop_string="END")]]
    assert Messages(script.url).say("?").ask(stream, stop_sequences=["END"]).stop_string == "END"
    assert script.requests[0].stop == ("END",)


@each_client
@streamed_or_not
def test_an_overflow_is_worded_as_frameworks_expect(script, client, stream):
    script.turns = [[Exhausted("No turn is left.")]]
    with pytest.raises(client.sdk.BadRequestError, match="No turn is left") as raised:
        client(script.url).say("?").ask(stream)
    if client is Messages:
        error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
        assert error.type == "invalid_request_error" and error.message.startswith("prompt is too long")
    else:
        error = openai.types.ErrorObject.model_validate(raised.value.body)
        assert error.code == "context_length_exceeded" and error.code in str(raised.value)
        assert error.message.startswith("This model's maximum context length is")


@each_client
@pytest.mark.parametrize("ending", [[ValueError("The sampler broke.")], [ChatReply("Another text")], []])
def test_a_stream_that_breaks_raises_in_the_sdk(script, client, ending):
    script.turns = [[Delta("Half"), *ending]]
    with pytest.raises(client.sdk.APIError, match="The gateway failed"):
        client(script.url).say("?").ask(stream=True)


CHAT_TOOLS = {"tools": [{"type": "function", "function": TIDE}]}
RESPONSES_TOOLS = {"tools": [{"type": "function", **TIDE}]}
MESSAGES_TOOLS = {"tools": [{"name": "tide", "input_schema": SCHEMA}]}
FORCED = {"tool_choice": "required", "forced_tool": "tide"}
SAMPLING = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 0}
NO_THINKING = {"template_arguments": {"enable_thinking": False}}
LOW_EFFORT = {"template_arguments": {"reasoning_effort": "low"}}


@pytest.mark.parametrize(
    ("client", "fields", "meaning"),
    [
        *[(client, SAMPLING, {"sampling": SAMPLING}) for client in CLIENTS],
        *[(client, {"chat_template_kwargs": {"enable_thinking": False}}, NO_THINKING) for client in CLIENTS],
        (Chat, CHAT_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "tide"}}}, FORCED),
        (Responses, RESPONSES_TOOLS | {"tool_choice": {"type": "function", "name": "tide"}}, FORCED),
        (Messages, MESSAGES_TOOLS | {"tool_choice": {"type": "tool", "name": "tide"}}, FORCED),
        (Chat, CHAT_TOOLS | {"tool_choice": "required"}, {"tool_choice": "required", "forced_tool": None}),
        (Messages, MESSAGES_TOOLS | {"tool_choice": {"type": "any"}}, {"tool_choice": "required", "forced_tool": None}),
        (Responses, {"tool_choice": "none"}, {"tool_choice": "none"}),
        (Messages, {"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (Chat, {"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        (Responses, {"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        (
            Messages,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"parallel_tool_calls": False},
        ),
        (Chat, {"stop": "END"}, {"stop": ("END",)}),
        (Chat, {"max_tokens": 9, "max_completion_tokens": 4}, {"max_tokens": 4}),
        (Chat, {"reasoning_effort": "none"}, NO_THINKING),
        (Responses, {"reasoning": {"effort": "low", "summary": "auto"}}, LOW_EFFORT),
        (Messages, {"thinking": {"type": "disabled"}}, NO_THINKING),
        (Messages, {"output_config": {"effort": "low"}}, LOW_EFFORT),
    ],
)
def test_a_field_is_honoured(client, fields, meaning):
    request = read(client, **fields)
    assert {name: getattr(request, name) for name in meaning} == meaning


@pytest.mark.parametrize(
    ("client", "fields"),
    [
        (Chat, {"n": 1, "logprobs": False, "presence_penalty": 0.0, "logit_bias": {}, "store": False, "seed": None}),
        (Chat, {"user": "u", "metadata": {"a": "b"}, "response_format": {"type": "text"}, "audio": None}),
        (Chat, {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {}}]}]}),
        (Responses, {"include": [], "store": False, "truncation": "disabled", "previous_response_id": None}),
        (Responses, {"include": ["reasoning.encrypted_content"], "text": {"format": {"type": "text"}}}),
        (Responses, {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]}),
        (Messages, {"metadata": {"user_id": "u"}, "system": [], "thinking": {"type": "adaptive"}}),
    ],
)
def test_a_field_that_asks_for_nothing_changes_nothing(client, fields):
    notices = set()
    assert read(client, notices, **fields) == read(client) and not notices


def test_a_wish_that_is_not_met_is_said_once(caplog):
    script = Script()
    fields = {"tools": [{"type": "function", **TIDE, "strict": True}], "text": {"verbosity": "low"}, "store": True}
    with listening(script.authorise) as script.url:
        assert [sent(script, Responses, [FULL], **fields).status_code for _ in range(2)] == [200, 200]
    assert [re.search("`(.*?)`", message)[1] for message in caplog.messages] == ["store", "strict", "verbosity"]


def user(*content):
    return [{"role": "user", "content": list(content)}]


BROKEN_CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": "{port"}}


@pytest.mark.parametrize(
    ("client", "fields", "param", "words"),
    [
        *[(client, {"temprature": 1}, "temprature", "not supported") for client in CLIENTS],
        *[
            (client, {"temperature": value}, "temperature", "")
            for client in CLIENTS
            for value in (-1, "1", float("nan"))
        ],
        (Chat, {"n": 2}, "n", "value 2"),
        (Chat, {"logprobs": True}, "logprobs", "value true"),
        (Chat, {"frequency_penalty": 0.5}, "frequency_penalty", "0.5"),
        (Chat, {"response_format": {"json_schema": {}, "type": "json_schema"}}, "response_format.type", "json_schema"),
        (Chat, {"messages": user({"type": "input_audio"})}, "messages[0].content[0].type", "input_audio"),
        (
            Chat,
            {"messages": user({"type": "image_url", "image_url": {"url": "/a.png"}})},
            "messages[0].content[0].image_url.url",
            "no URL is fetched",
        ),
        (Chat, {"messages": [{"role": "function", "content": ""}]}, "messages[0].role", "function"),
        (Chat, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id", "required"),
        (Chat, {"messages": [{"content": ""}]}, "messages[0]", "role"),
        (Chat, {"messages": ["Hello"]}, "messages[0]", "must be an object"),
        (Chat, {"messages": []}, "messages", "at least 1"),
        (Chat, {"messages": None}, "messages", "required"),
        (
            Chat,
            {"messages": [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]},
            "messages[0].tool_calls[0].function.arguments",
            "JSON object",
        ),
        (Chat, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "custom"),
        (Chat, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name", "required"),
        (Chat, {"tool_choice": "required"}, "tool_choice", "no `tools`"),
        (Chat, {"tool_choice": "any"}, "tool_choice", "'required'"),
        (Chat, {"tool_choice": {"type": "function", "name": "tide"}}, "tool_choice.function", "required"),
        (Chat, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "allowed_tools"),
        (Chat, {"stop": [""]}, "stop[0]", "at least 1"),
        (Chat, {"max_tokens": 0}, "max_tokens", "1"),
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        (Responses, {"truncation": "auto"}, "truncation", "auto"),
        (Responses, {"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include[0]", "logprobs"),
        (Responses, {"text": {"format": {"type": "json_object"}}}, "text.format.type", "json_object"),
        (Responses, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        (Responses, {"input": user({"type": "input_file"})}, "input[0].content[0].type", "input_file"),
        (
            Responses,
            {"input": user({"type": "input_image", "image_url": "data:image/png;base64,AAAA"})},
            "input[0].content[0].image_url",
            "is damaged",
        ),
        (Responses, RESPONSES_TOOLS | {"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "'x'"),
        (Messages, {"max_tokens": None}, "max_tokens", "required"),
        (
            Messages,
            {"messages": user({"type": "image", "source": {"type": "url"}})},
            "messages[0].content[0].source.type",
            "base64",
        ),
        (Messages, {"messages": user({"type": "text", "text": 1})}, "messages[0].content[0].text", "string"),
        (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type", "bash_20250124"),
        (Messages, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format", "json_schema"),
        (Messages, {"messages": [{"role": "assistant", "content": "a"}]}, "messages", "start of the reply"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, param, words):
    with pytest.raises(Refused) as raised:
        read(client, **fields)
    assert (raised.value.status, raised.value.param) == (400, param)
    assert param in str(raised.value) and words in str(raised.value)


@pytest.mark.parametrize(
    ("client", "params"),
    [
        (Chat, CompletionCreateParamsStreaming),
        (Responses, ResponseCreateParamsStreaming),
        (Messages, MessageCreateParamsStreaming),
    ],
)
@settings(max_examples=25)
@given(value=values)
def test_any_value_of_any_of_the_sdks_fields_is_read_or_refused(client, params, value):
    for name in params.__annotations__:
        for wrapped in (value, [value], [{"role": value, "type": value}], user({"type": value}), {"type": value}):
            try:
                assert read(client, **{name: wrapped}).messages
            except Refused as refused:
                assert refused.status == 400 and refused.param.startswith(name)


def test_messages_reads_a_prefill_an_error_and_turns_in_a_row():
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "No such port.", "is_error": True}
    ends = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "It is"}]
    messages = [*HELLO, *user(failed, {"type": "text", "text": "Again"}), *ends]
    assert read(Messages, messages=messages).messages == [
        Message("tool", "Error: No such port.", {"tool_call_id": "c"}),
        Message("user", "Hello\nAgain"),
        Message("system", "Be brief."),
        Message("assistant", "It is", {PREFILL: True}),
    ]


def test_responses_keeps_two_replies_in_a_row_apart():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]}
    said = [{"role": "assistant", "content": text} for text in "abc"]
    first = Message("assistant", "a")
    assert read(Responses, input=[{"role": "developer", "content": "Go"}, *said[:2], thought, said[2]]).messages == [
        Message("system", "Go"),
        first,
        replace(first, content="b"),
        Message("assistant", "c", {"reasoning_content": "Hm"}),
    ]
