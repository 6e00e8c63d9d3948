from dataclasses import replace
from importlib.resources import files

import pytest
from families import FAMILIES
from grpoctl.envs.linalg import Linalg, generated
from tiny import CHATML, IM_END, tokenizer

from grpoctl import Env, Message, Step, Task
from grpoctl.core.episode import Episode
from grpoctl.core.settings import RolloutSettings
from grpoctl.rollout.chat import Chat
from grpoctl.rollout.play import Play
from grpoctl.rollout.players import Model, ModelPlayer, Reply, ScriptedPlayer
from grpoctl.rollout.samplers.sampler import Decoding
from grpoctl.rollout.tools import read_plain, with_tools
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


def family_chat(name):
    words = FAMILIES[name].tokenizer()
    return Chat(words, frozenset([words.eos_token_id]), 10_000)


def replying(chat, *replies):
    left = list(replies)

    def sample(request):
        request.ids.extend(chat.tokenizer.encode(left.pop(0)))
        request.logprobs.extend([0.0] * len(request.ids))
        assert request.stopped

    return ModelPlayer(Model(chat, None, Decoding(stop_ids=chat.stop_ids), 1000), 0, sample)


@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4", "Mistral Medium 3.5"])
@pytest.mark.parametrize("thought", ["", "Done."])
def test_a_warm_start_learns_a_familys_own_marks(name, thought):
    family, chat = FAMILIES[name], family_chat(name)
    last = family.saying(thought, "5") if thought else f"{family.lead}5{family.end}"
    sampled = play(Adder(), replying(chat, family.calling("Add."), last))
    replies = iter([f"<think>Add.</think>\n{CALL}", f"<think>{thought}</think>5" if thought else "5"])
    scripted = play(Adder(), ScriptedPlayer(lambda _: Reply(next(replies))))
    assert tokenised(Demonstration("t", (scripted,)), chat) == [list(sampled.contexts())]


def test_gpt_oss_may_name_the_tool_after_the_channel():
    chat, env = family_chat("gpt-oss"), Adder()
    chat.tokenizer.add_special_tokens({"extra_special_tokens": ["<|constrain|>"]}, replace_extra_special_tokens=False)
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"terms":[2,3]}<|call|>'
    episode = play(env, replying(chat, FAMILIES["gpt-oss"].thought.format("Add.") + call, "5<|return|>"))
    assert env.heard[0] == Message("assistant", "<think>Add.</think>", {"tool_calls": PARSED})
    assert chat.tokenizer.decode(episode.turns[1].prompt_ids).startswith("<|start|>functions.add to=assistant")


@pytest.mark.parametrize(("end", "closer"), [("<|return|>", ""), ("<|call|>", ""), ("", "<|end|>")])
def test_gpt_oss_gets_one_end_marker_between_turns(end, closer):
    chat = family_chat("gpt-oss")
    cue = chat.continuation(chat.tokenizer.encode(f"5{end}"), [Message("user", "Sure?")])
    assert chat.tokenizer.decode(cue.ids) == f"{closer}<|start|>user<|message|>Sure?<|end|><|start|>assistant"


def test_a_result_without_a_call_is_shown_as_the_users_where_the_template_needs_a_call():
    chat = family_chat("Gemma 4")
    cue = chat.continuation(chat.tokenizer.encode("5<turn|>"), [Message("tool", "7")])
    assert cue.text == "<turn|>\n<|turn>user\nResult: 7<turn|>\n<|turn>model\n"


@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4", "Mistral Medium 3.5"])
def test_no_part_of_a_familys_thinking_is_ever_the_replys_text(name):
    family, words = FAMILIES[name], FAMILIES[name].tokenizer()
    ids = words.encode(family.saying("Is it 4?", "It is 5."))[:-1]
    starts = [Message("assistant", words.decode(ids[:length])) for length in range(len(ids) + 1)]
    assert all("It is 5.".startswith(reply.text) and "Is it 4?".startswith(reply.thought) for reply in starts)
    assert (starts[-1].thought, starts[-1].text, starts[-1].thinks_first) == ("Is it 4?", "It is 5.", True)
    assert not Message("assistant", f"Write {family.thought}.").thought


def test_gemma_may_begin_inside_the_thought_that_its_template_opened_after_a_result():
    words = replace(FAMILIES["Gemma 4"], template="gemma4_v5").tokenizer()
    settings = RolloutSettings(chat_template_kwargs={"enable_thinking": True})
    chat, env = Chat(words, frozenset([words.eos_token_id]), 10_000, settings), Adder()
    play(env, replying(chat, FAMILIES["Gemma 4"].calling("Add."), "Done.<channel|>5<turn|>"))
    assert (env.heard[1].thought, env.heard[1].text) == ("Done.", "5")


@pytest.mark.parametrize("template", ["mistral", "mistral_v3", "mistral_medium_3_5_v2"])
def test_mistrals_templates_take_linalgs_roles(template):
    words = replace(FAMILIES["Mistral 7B"], template=template).tokenizer()
    chat, task = Chat(words, frozenset([words.eos_token_id]), 10_000), generated.generated_tasks("val", [1])[0]
    prompt = chat.opening(with_tools(rules_and_query := Linalg().prompt(task), Linalg.tools))
    assert all(message.content in prompt.text for message in rules_and_query) and "determinant(" in prompt.text
    result = chat.continuation([words.eos_token_id], [Message("tool", "5", {"name": "determinant"})], prompt)
    assert words.decode(result.ids).replace(" ", "") == "[INST]Result:5[/INST]"
