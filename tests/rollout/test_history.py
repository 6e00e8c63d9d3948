"""A client's requests as token contexts, and sampled ids as its replies."""

import functools
from dataclasses import replace

import pytest
from rollout.test_tool_calls import CALL, FORMATS, Adder, chat_for, model_writing, play
from tiny import IM_END

from grpoctl import Message
from grpoctl.core.messages import PREFILL
from grpoctl.rollout.gateway.history import History
from grpoctl.rollout.gateway.replies import Draft
from grpoctl.rollout.gateway.request import ChatRequest, Exhausted
from grpoctl.rollout.players import Model
from grpoctl.rollout.samplers.sampler import Decoding

ASK = Message("user", "2 + 3?")
MORE = Message("user", "More.")
OTHER = {"type": "function", "function": {"name": "sub", "parameters": {}}}
chat_named = functools.cache(chat_for)


class Client:
    """Asks a model that writes what it is told to, one character to a token, which no tokenizer would give."""

    def __init__(self, template="plain", **history):
        self.chat, self.history = chat_named(template), History(**history)
        self.model = Model(self.chat, None, Decoding(stop_ids=self.chat.stop_ids), 1000)

    def __call__(self, writes, *messages, **fields):
        question = self.history.place(ChatRequest(messages, **fields))
        draft = Draft(self.model, question, 0, None)
        ids = iter([*(token for letter in writes for token in self.chat.tokenizer.encode(letter)), IM_END])
        while not draft.sampling.finished:
            draft.sampling.ids.append(next(ids))
        self.context, self.last = self.chat.tokenizer.decode(draft.sampling.context), draft.finish()
        self.history.add(question, self.last)
        return self.last


def calling(*calls, text=""):
    listed = [{"id": id_, "type": "function", "function": {"name": "add", "arguments": args}} for id_, args in calls]
    return Message("assistant", text, {"tool_calls": listed})


def result(id_, text):
    return Message("tool", text, {"tool_call_id": id_})


@pytest.mark.parametrize("template", FORMATS)
def test_an_agent_gets_the_contexts_that_an_environment_would(template):
    ask, written = Client(template), FORMATS[template][0]
    first = ask(written, ASK, tools=Adder.tools)
    assert (first.reply.thought, first.reply.text) == ("Add.", "")
    assert [(call.name, call.arguments) for call in first.reply.calls] == [("add", {"terms": [2, 3]})]
    second = ask("5", ASK, calling(("renamed", {"terms": [2.0, 3]})), result("renamed", "5"), tools=Adder.tools)
    assert second.earlier is first
    episode = play(Adder(), model_writing(ask.chat, written, "5"))
    assert [first.turn.prompt_ids, second.turn.prompt_ids] == [turn.prompt_ids for turn in episode.turns]


def test_sampled_ids_are_reused_and_an_edit_or_other_tools_open_a_context():
    ask = Client()
    first = ask("hello ", ASK)
    second = ask("x", ASK, Message("assistant", "hello"), MORE)
    assert len(first.turn.reply_ids) == 7
    assert second.context()[: len(first.context())] == first.context()
    assert ask("x", ASK, Message("assistant", "hullo"), MORE).earlier is None
    assert ask("x", ASK, Message("assistant", "hello"), MORE, tools=Adder.tools).earlier is None
    assert ask("x", ASK, Message("assistant", "hello"), MORE, Message("assistant", "edited"), MORE).earlier is first


@pytest.mark.parametrize("template", FORMATS)
def test_foreign_calls_are_shown_in_the_models_format_with_results_in_their_order(template):
    ask = Client(template)
    calls = calling(("a", {"terms": [2, 3]}), ("b", {"note": "</tool_call>"}), text="So.")
    ask("x", ASK, calls, result("b", "2nd result"), result("a", "5"), tools=Adder.tools)
    written, _, shown = FORMATS[template]
    assert ask.context.count(written.partition("</think>")[2]) == 1
    assert ask.context.index(shown.removesuffix("<|im_end|>")) < ask.context.index("2nd result")


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("choice", [{"forced_tool": "add"}, {"tool_choice": "required"}])
def test_a_forced_call_is_context(template, choice):
    ask, call = Client(template), FORMATS[template][0].partition("</think>")[2]
    opening = ask.chat.call_opening(choice.get("forced_tool"))
    assert call.startswith(opening)
    assert opening.startswith("<tool_call>")
    assert ("add" in opening) == ("forced_tool" in choice)
    exchange = ask(call.removeprefix(opening), ASK, tools=[*Adder.tools, OTHER], **choice)
    assert ask.context.endswith(opening)
    assert len(exchange.turn.reply_ids) == len(call) - len(opening) + 1
    assert ([call.name for call in exchange.reply.calls], exchange.reply.text) == (["add"], "")


@pytest.mark.parametrize(
    ("written", "fields", "calls"),
    [
        (CALL * 2, {}, 2),
        (CALL * 2, {"parallel_tool_calls": False}, 1),
        (CALL, {"tool_choice": "none"}, 0),
        (CALL.replace("add", "absent"), {}, 0),
        (CALL.replace("3", "NaN"), {}, 0),
        (CALL.replace("]", ""), {}, 0),
    ],
)
def test_calls_that_cannot_be_made_stay_text(written, fields, calls):
    reply = Client()(written, ASK, tools=Adder.tools, **fields).reply
    assert (len({call.id for call in reply.calls}), reply.text) == (calls, "" if calls else written)


@pytest.mark.parametrize("returned", ["go", "goEND"])
def test_a_stop_string_cuts_the_text_and_keeps_its_ids(returned):
    ask = Client()
    first = ask("goEND never", ASK, stop=["END"])
    assert (first.reply.text, first.reply.stop_string, first.reply.cut_off) == ("go", "END", False)
    assert ask("x", ASK, Message("assistant", returned), MORE).earlier is first
    assert "goEND<|im_end|>\n<|im_start|>user" in ask.context


def test_a_prefill_is_continued_and_not_repeated():
    ask = Client()
    first = ask(" is 5", ASK, Message("assistant", "It", {PREFILL: True}), max_tokens=3)
    assert (first.reply.text, first.reply.cut_off, first.message.content) == (" is", True, "It is")
    assert ask("x", ASK, Message("assistant", "It is"), MORE).earlier is first


def test_replies_that_differ_only_in_thought_are_told_apart_by_it():
    ask = Client()
    first, second = ask("<think>a</think>5", ASK), ask("<think>b</think>5", ASK)
    assert ask("x", ASK, Message("assistant", "5", {"reasoning_content": "a"}), MORE).earlier is first
    assert ask("x", ASK, Message("assistant", "5"), MORE).earlier is second


def test_a_bounded_history_forgets_what_was_used_longest_ago():
    ask = Client(limit=2, system="Be brief.")
    first, _ = ask("1", Message("system", "A"), Message("system", "B"), ASK), ask("2", ASK)
    assert first.shown[0] == Message("system", "Be brief.\n\nA\n\nB")
    assert ask("x", Message("system", "A"), Message("system", "B"), ASK, Message("assistant", "1")).earlier is first
    assert ask("x", ASK, Message("assistant", "2"), MORE).earlier is None


def test_messages_that_fill_the_context_are_refused():
    with pytest.raises(Exhausted, match="the context holds 10000"):
        Client()("x", replace(ASK, content="a" * 10_000))
