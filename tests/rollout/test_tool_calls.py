from importlib.resources import files

import pytest
from tiny import CHATML, IM_END, tokenizer

from grpoctl import Env, Message, Step, Task
from grpoctl.core.episode import Episode
from grpoctl.core.settings import RolloutSettings
from grpoctl.rollout.chat import Chat
from grpoctl.rollout.play import Play
from grpoctl.rollout.players import Model, ModelPlayer, Reply, ScriptedPlayer
from grpoctl.rollout.samplers.sampler import Decoding
from grpoctl.rollout.tools import read_plain
from grpoctl.session.data.warm_start_tokens import Demonstration, tokenised

PARAMETERS = {
    "type": "object",
    "properties": {"terms": {"type": "array", "items": {"type": "integer"}}, "note": {"type": "string"}},
    "required": ["terms"],
}
CALL = '<tool_call>{"name": "add", "arguments": {"terms": [2, 3]}}</tool_call>'
PARSED = [{"type": "function", "function": {"name": "add", "arguments": {"terms": [2, 3]}}}]
XML = "<tool_call>\n<function=add>\n<parameter=terms>\n[2, 3]\n</parameter>\n</function>\n</tool_call>"
# For each template: how its model writes the first reply, and is shown the tool and its result.
FORMATS = {
    "plain": (f"<think>Add.</think>{CALL}", "add(terms: integer[], note?: string) Sum.", "user\nResult: 5<|im_end|>"),
    "qwen2_5": (
        '<think>Add.</think><tool_call>\n{"name": "add", "arguments": {"terms": [2, 3]}}\n</tool_call>',
        '<tools>\n{"type": "function"',
        "<tool_response>\n5\n</tool_response>",
    ),
    "qwen3_5_think": (f"Add.</think>{XML}", '<tools>\n{"type": "function"', "<tool_response>\n5\n</tool_response>"),
}


class Adder(Env):
    tools = ({"type": "function", "function": {"name": "add", "description": "Sum.", "parameters": PARAMETERS}},)
    restart = False

    def reset(self, task):
        self.heard = []
        return [Message("user", "2 + 3?")]

    def step(self, reply):
        self.heard.append(reply)
        if not (calls := reply.extra["tool_calls"]):
            return Step(done=True)
        total = str(sum(calls[0]["function"]["arguments"]["terms"]))
        return Step([Message("user" if self.restart else "tool", total)], restart=self.restart)


def chat_for(name):
    template = CHATML if name == "plain" else (files("trl") / f"chat_templates/{name}.jinja").read_text()
    return Chat(tokenizer(template), frozenset([IM_END]), 10_000)


def play(env, player):
    episode = Play(Episode(Task("t")), RolloutSettings()).run(lambda: env, lambda _: player)
    assert episode.error is None, episode.error
    return episode


def model_writing(chat, *replies):
    left = list(replies)

    def sample(request):
        request.ids.extend([*chat.tokenizer.encode(left.pop(0)), IM_END])
        request.logprobs.extend([0.0] * len(request.ids))

    return ModelPlayer(Model(chat, None, Decoding(1.0, 1.0, 0, chat.stop_ids), 1000), 0, sample)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_is_shown_its_own_format_and_a_warm_start_gets_the_very_same_tokens(name):
    (written, listed, result), chat, env = FORMATS[name], chat_for(name), Adder()
    last = "</think>5" if name == "qwen3_5_think" else "5"
    sampled = play(env, model_writing(chat, written, last))
    assert env.heard[0] == Message("assistant", "<think>Add.</think>", {"tool_calls": PARSED})
    marks = {"in_thought": True, "native_calls": PARSED} if name == "qwen3_5_think" else {}
    assert sampled.messages[1] == Message("assistant", written, marks)
    assert listed in chat.tokenizer.decode(sampled.turns[0].prompt_ids)
    assert result in chat.tokenizer.decode(sampled.turns[1].prompt_ids)

    replies = iter([f"<think>Add.</think>{CALL}", "5"])
    scripted = play(Adder(), ScriptedPlayer(lambda _: Reply(next(replies))))
    assert tokenised(Demonstration("t", (scripted,)), chat) == [list(sampled.contexts())]


def test_the_tools_are_shown_again_after_a_restart():
    chat, env = chat_for("plain"), Adder()
    env.restart = True
    episode = play(env, model_writing(chat, CALL, "5"))
    assert [chat.tokenizer.decode(turn.prompt_ids).count("add(terms") for turn in episode.turns] == [1, 1]


@pytest.mark.parametrize("name", ["plain", "qwen2_5"])
@pytest.mark.parametrize("inside", ['{"name": "add"', "[1]", '{"name": 3}', "[" * 3000])
def test_a_broken_call_is_text_and_no_error(name, inside):
    chat, text = chat_for(name), f"<tool_call>{inside}</tool_call>"
    reply = chat.parsed(chat.opening([Message("user", "?")]), [*chat.tokenizer.encode(text), IM_END], Adder.tools)
    assert (reply.content, reply.extra["tool_calls"]) == (text, [])


def test_only_calls_that_end_a_reply_leave_its_content_and_thoughts_are_no_calls():
    assert read_plain(f"So: {CALL}\n{CALL}\n") == Message("assistant", "So:", {"tool_calls": PARSED * 2})
    assert read_plain(f"{CALL} done") == Message("assistant", f"{CALL} done", {"tool_calls": PARSED})
    assert not read_plain(f"<think>{CALL}</think>").extra["tool_calls"]
    assert not read_plain(f"<think>{CALL}").extra["tool_calls"]
