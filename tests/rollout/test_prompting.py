"""Thinking, template arguments, prefill and stop strings, between messages and tokens."""

from dataclasses import replace
from importlib.resources import files

import pytest
from grpoctl.envs.bdo import Bdo
from rollout.rig import Dictated, blanks, play, talk
from tiny import CHATML, IM_END, tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpoctl import Message, Step, UsageError
from grpoctl.core.settings import RolloutSettings
from grpoctl.rollout.chat import Chat
from grpoctl.rollout.players import Model, Reply
from grpoctl.rollout.samplers.sampler import Decoding
from grpoctl.session.data.warm_start_tokens import Demonstration, tokenised, transcript

QWEN = (files("trl") / "chat_templates/qwen3_5_think.jinja").read_text()
WORDS = tokenizer()
OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
QUESTION = Message("user", "?")


def chat_with(template=CHATML, max_context=8192, **settings):
    return Chat(tokenizer(template), frozenset([IM_END]), max_context, RolloutSettings(**settings))


def saying(chat, *replies, max_new_tokens=999):
    sampler = Dictated([[*WORDS.encode(reply), IM_END] for reply in replies])
    return Model(chat, sampler, Decoding(stop_ids=chat.stop_ids, stop=chat.stop), max_new_tokens)


def asking(*prompt, turns=2, **attributes):
    def reset(self, task):
        self.left = turns
        return list(prompt)

    return type("Asking", (talk(turns),), {"reset": reset, **attributes})


def shown(model):
    return [WORDS.decode(context) for context in model.sampler.contexts]


def learned(rows):
    return "".join(WORDS.decode([ids[position] for position in positions]) for ids, positions in rows)


@pytest.mark.parametrize(
    ("content", "opened", "thought", "text", "first"),
    [
        ("  42\n", False, "", "  42\n", False),
        ("\n<think>\na\n</think>\n\n42", False, "a", "42", True),
        ("a\n</think>\n\n42", True, "a", "42", True),
        ("a</think>42", False, "a", "42", False),
        ("Perhaps 42", True, "Perhaps 42", "", False),
        ("<think>Perhaps 42", False, "Perhaps 42", "", False),
        ("</think>42", True, "", "42", False),
        ("<think>a</think>42", True, "<think>a", "42", False),
        ("<think>a</think>41<think>b</think>42", False, "a\nb", "41\n42", False),
        ("41 <think>a</think>42", False, "a", "41\n42", False),
        ("<think>a</think>42<think>41", False, "a\n41", "42", False),
        ("<think>```</think>42", False, "```", "42", True),
        ("a</think>```\n'</think>'\n```", True, "a", "```\n'</think>'\n```", True),
        ('<tool_call>"<think>"</tool_call>', False, "", '<tool_call>"<think>"</tool_call>', False),
    ],
)
def test_a_reply_is_its_thought_and_its_text(content, opened, thought, text, first):
    reply = Message("assistant", content, {"in_thought": opened})
    assert (reply.content, reply.thought, reply.text, reply.thinks_first) == (content, thought, text, first)
    assert Message("user", content).text == content


@pytest.mark.parametrize(
    ("run", "row", "ending"),
    [
        ({}, None, OPEN),
        ({"enable_thinking": False}, None, CLOSED),
        ({"enable_thinking": False}, {"enable_thinking": None}, CLOSED),
        ({"enable_thinking": False}, {"enable_thinking": True}, OPEN),
        ({}, {"enable_thinking": False}, CLOSED),
    ],
)
def test_template_arguments_hold_on_every_turn_and_decide_who_is_thinking(run, row, ending):
    model = saying(chat_with(QWEN, chat_template_kwargs=run), "42")
    (episode,) = play(asking(Message("user", "?", {"chat_template_kwargs": row})), model, system="Be brief.")
    assert [context.endswith(ending) for context in shown(model)] == [True, True]
    assert [m.text for m in episode.messages if m.role == "assistant"] == ["" if ending == OPEN else "42"] * 2
    assert tokenised(Demonstration("t", (replace(episode, turns=()),)), model.chat) == [list(episode.contexts())]


def test_an_argument_that_cannot_act_is_named(caplog):
    chat = chat_with(QWEN, chat_template_kwargs={"enable_thinking": False, "enable_thinkng": False})
    chat.prompt([Message("user", "?", {"chat_template_kwargs": {"effort": 1}})])
    assert [record.getMessage().split("'")[-2] for record in caplog.records] == ["enable_thinkng", "effort"]
    for key in ("tokenize", "messages", "chat_template"):
        with pytest.raises(UsageError, match=f"--template-arg cannot set '{key}'"):
            chat_with(chat_template_kwargs={key: 1})
        with pytest.raises(UsageError, match=f"chat_template_kwargs cannot set '{key}'"):
            chat.prompt([Message("user", "?", {"chat_template_kwargs": {key: 1}})])


def test_no_mark_reaches_a_template():
    chat = chat_with(CHATML.replace("m.content", "m.content ~ (m | list)"))
    prompt = [Message("user", "?", {"chat_template_kwargs": {}}), Message("assistant", "a", {"in_thought": True})]
    assert WORDS.decode(chat.prompt([*prompt, QUESTION])).count("['role', 'content']") == 3


def test_thinking_that_the_template_opened_is_no_action():
    env, task = Bdo(), Bdo().tasks("train")[0]
    env.reset(task)
    wanted = [replace(blanks()[0], task=task)]
    (closed,) = play(Bdo, saying(chat_with(QWEN), "Not {this}.</think>" + env.expert()), wanted)
    (unclosed,) = play(Bdo, saying(chat_with(QWEN), env.expert()), wanted)
    assert (closed.parts["malformed"], unclosed.parts["malformed"]) == (0, 1)


@pytest.mark.parametrize("template", [CHATML, QWEN], ids=["plain", "opening"])
def test_a_prefill_begins_every_reply_and_carries_no_loss(template):
    model = saying(chat_with(template, prefill="<think>\nFirst,"), " add.</think>5")
    (episode,) = play(talk(2), model)
    assert [context.endswith(OPEN + "First,") for context in shown(model)] == [True, True]
    assert learned(episode.contexts()) == " add.</think>5<|im_end|>" * 2
    assert [(m.thought, m.text, m.thinks_first) for m in episode.messages[1::2]] == [("First, add.", "5", True)] * 2
    (scripted,) = play(talk(2), lambda *_: Reply("<think>\nFirst, add.</think>5"))
    assert tokenised(Demonstration("t", (scripted,)), model.chat) == [list(episode.contexts())]


def test_a_prompts_own_prefill_replaces_the_runs_for_one_reply():
    env = asking(QUESTION, Message("assistant", "Own:", {"prefill": True}))
    model = saying(chat_with(prefill="Run:"), " x")
    (episode,) = play(env, model)
    assert shown(model)[0] == "<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\nOwn:"
    assert [m.content for m in episode.messages[2::2]] == ["Own: x", "Run: x"]
    for first in (" x", "Own: x"):
        (scripted,) = play(env, lambda _, seen, first=first: Reply(first if len(seen) == 2 else "Run: x"))
        assert scripted.messages == episode.messages
    assert tokenised(Demonstration("t", (scripted,)), model.chat) == [list(episode.contexts())]


def test_a_prefill_keeps_the_space_that_a_tokenizer_drops_from_the_start_of_a_text():
    core = Tokenizer(models.WordLevel({"?": 0, "▁is": 1, "▁42": 2}, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=core, chat_template="{{ messages | join(' ', 'content') }} ")
    chat = Chat(words, frozenset(), 99, RolloutSettings(prefill="is"))
    assert (chat.text([2]), chat.reply(chat.opening([QUESTION]), [2]).content) == ("42", "is 42")


def test_a_tool_call_that_a_prefill_begins_is_read():
    heard = []
    tools = [{"type": "function", "function": {"name": "f", "description": "Does."}}]
    env = asking(QUESTION, tools=tools, step=lambda _, reply: heard.append(reply) or Step(done=True))
    chat = chat_with(QWEN, prefill="<tool_call>\n", stop=["END"], chat_template_kwargs={"enable_thinking": False})
    play(env, saying(chat, "<function=f>\n</function>\n</tool_call>END more"))
    play(env, saying(chat_with(QWEN), "Or <tool_call>\n<function=f>\n</function>\n</tool_call>"))
    assert [[call["function"]["name"] for call in m.extra["tool_calls"]] for m in heard] == [["f"], []]
    assert [m.text for m in heard] == ["", ""]


def test_an_example_without_the_prefill_is_learned_whole_and_one_without_thinking_closes_the_block(caplog):
    example = Demonstration("t", (transcript([QUESTION], [Message("assistant", "42")]),))
    assert tokenised(example, chat_with(prefill="So")) == tokenised(example, chat_with())
    assert "learned whole" in caplog.text
    assert learned(*tokenised(example, chat_with(QWEN))) == "</think>42<|im_end|>"


@pytest.mark.parametrize(("stop", "text", "sampled"), [("ell", "a h", "a hello"), ("é!", "a hello ", "a hello é!")])
def test_a_stop_string_cuts_the_text_and_keeps_the_ids(stop, text, sampled):
    model = saying(chat_with(stop=["never", stop]), "a hello é! more", max_new_tokens=len(WORDS.encode(sampled)))
    (episode,) = play(talk(2), model)
    assert (episode.outcome, episode.messages[1].content, learned(episode.contexts())) == (
        "finished",
        text,
        sampled * 2,
    )
    assert f"assistant\n{sampled}<|im_end|>\n<|im_start|>user" in shown(model)[1]
    (scripted,) = play(talk(2), lambda *_: Reply("a hello é! more"), stop=[stop])
    assert scripted.messages == episode.messages


@pytest.mark.parametrize("fault", ["raise_exception('No.')", "m.content + 1"])
def test_whatever_a_template_raises_is_the_users_mistake(fault):
    template = CHATML.replace("m.content", f"({fault}) if m.role == 'system' else m.content")
    chat, system = chat_with(template), Message("system", "a")
    for use in (chat.prompt, chat.fits, chat.length, lambda messages: chat.continuation([], messages)):
        with pytest.raises(UsageError, match=r"refuses a prompt with the roles .*system"):
            use([system, system, QUESTION])
    with pytest.raises(UsageError, match=r"my\.jsonl:3: The chat template refuses"):
        tokenised(Demonstration("my.jsonl:3", (transcript([system], [Message("assistant", "b")]),)), chat)


@pytest.mark.parametrize("loop", ["if m.role != 'system'", "if m.role != 'system' or raise_exception('No.')"])
def test_a_system_message_that_the_template_drops_or_refuses_begins_the_users(loop):
    chat = chat_with(CHATML.replace("in messages", f"in messages {loop}"))
    assert chat.prompt([Message("system", "a"), Message("user", "b")]) == chat.prompt([Message("user", "a\n\nb")])


def test_only_the_start_of_a_huge_text_is_tokenized(monkeypatch):
    chat, huge, sizes = chat_with(), "x " * 500_000, []
    encode = chat.tokenizer.encode
    monkeypatch.setattr(chat.tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how))
    assert not chat.fits([Message("user", huge)]) and chat.length([Message("user", huge)]) > chat.max_context
    for side in (huge, transcript([QUESTION], [Message("assistant", huge)])):
        (((ids, _),),) = tokenised(Demonstration("t", (side,)), chat)
        assert len(ids) > chat.max_context
    assert max(sizes) < 100_000


def test_a_long_text_that_fits_is_tokenized_whole():
    prompt = [Message("user", "hello" * 30_000)]
    ids = WORDS.apply_chat_template([prompt[0].to_dict()], add_generation_prompt=True, return_dict=False)
    assert chat_with(max_context=len(ids) + 1).prompt(prompt) == ids
    assert [chat_with(max_context=len(ids) + room).fits(prompt) for room in (0, 1)] == [False, True]
