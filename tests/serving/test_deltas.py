from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rollout.rig import dictated
from tiny import CHATML, IM_END, tokenizer

from grpoctl.core.messages import PREFILL, Message
from grpoctl.rollout.gateway.history import History
from grpoctl.rollout.gateway.replies import Draft
from grpoctl.rollout.gateway.request import ChatRequest
from grpoctl.rollout.serving.deltas import Stream, call_marks

MODELS = {False: dictated(max_new_tokens=999)}
MODELS[True] = dictated(words=tokenizer(CHATML.replace("assistant\n{%", "assistant\n<think>{%")), max_new_tokens=999)
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def streamed(text, opened=False, given="", **asked):
    """Sample `text` a byte at a time. Give the thought and text sent, the reply unstreamed, and as it is completed."""
    model, messages = (
        MODELS[opened],
        [Message("user", "?"), *[Message("assistant", given, {PREFILL: True})] * bool(given)],
    )
    draft = Draft(model, History().place(ChatRequest(messages, **asked)), 0, None)
    marks = call_marks(model.chat.call_opening(None)) if asked.get("tools") else ()
    stream, sent = Stream(draft.cue.prefill, given, asked.get("stop", ()), marks), {True: "", False: ""}
    for token in [*model.chat.tokenizer.encode(text), IM_END]:
        draft.sampling.ids.append(token)
        if draft.sampling.finished:
            break
        for delta in stream.more(model.chat.reply(draft.cue, draft.sampling.ids)):
            sent[delta.thinking] += delta.text
    reply = draft.finish().reply
    return sent[True], sent[False], reply, stream.completed(reply)


@pytest.mark.parametrize(
    ("text", "options", "thought", "said"),
    [
        ("Grüße, 世界 🌍", {}, "", "Grüße, 世界 🌍"),
        ("one, END not; ENDED", {"stop": ["ENDED"]}, "", "one, END not;"),
        ("<think>\nHm, 1 < 2.\n</think>\n\nYes.", {}, "Hm, 1 < 2.", "Yes."),
        ("Hm.</think> Yes.", {"opened": True}, "Hm.", "Yes."),
        (f"a < b, so:\n{CALL}", {"tools": [TOOL]}, "", "a < b, so:"),
        (f"<think>{CALL}?</think>No.", {"tools": [TOOL]}, f"{CALL}?", "No."),
        (f"So {CALL}", {}, "", f"So {CALL}"),
        (" is blue.", {"given": "The sky"}, "", " is blue."),
    ],
)
def test_all_that_is_certain_is_sent_before_the_end_and_nothing_else(text, options, thought, said):
    *sent, reply, completed = streamed(text, **options)
    assert sent == [thought, said] == [reply.thought, reply.text.rstrip()]
    assert completed == reply


def test_text_that_a_lone_closing_tag_turns_into_a_thought_stays_text():
    assert streamed("Maybe 3.</think>It is 4.")[3].text == "Maybe 3.\nIt is 4."


@pytest.mark.parametrize(
    ("opening", "mark"),
    [('<tool_call>\n{"name":', "<tool_call>"), ("[TOOL_CALLS][", "[TOOL_CALLS]"), ('{"name":', "{")],
)
def test_a_call_is_held_back_from_its_first_tag_however_the_model_spaces_the_rest(opening, mark):
    assert call_marks(opening)[0] == mark


PIECES = ["a", "b", "ab", " ", "\n", "é", "🌍", "<", "</", "```", "<think>", "</think>", "<tool_call>", CALL]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
    st.booleans(),
    st.lists(st.sampled_from(["abb", "b\n", "é🌍", "k>a"]), max_size=2),
    st.sampled_from([(), [TOOL]]),
)
def test_a_streamed_reply_begins_with_its_deltas_and_says_what_the_unstreamed_one_does(text, opened, stop, tools):
    thought, said, reply, completed = streamed(text, opened, stop=stop, tools=tools)
    assert completed.thought.startswith(thought)
    assert completed.text.startswith(said)
    assert "\ufffd" not in thought + said
    assert not (tools and "<tool_call>" in said)
    if not ("</think>" in text and said):  # Else a closing tag may have made a thought of what was sent as text.
        assert replace(completed, text=completed.text.strip()) == replace(reply, text=reply.text.strip())
