import json
import shutil
import warnings
from importlib.resources import files

import pytest
from rollout.rig import accumulate, batch_of, blanks, dictated, load, make_learner, play, talk
from tiny import CHATML, END_OF_TEXT, IM_END, IM_START, tokenizer
from tokenizers.processors import TemplateProcessing

from grpoctl.core.errors import UsageError
from grpoctl.core.messages import Message
from grpoctl.models.policy import Policy
from grpoctl.rollout.chat import Chat

WORDS = tokenizer()
X, Y = WORDS.encode("xy")


def real_template(name, *special):
    """A published model's template, as TRL ships it, on the tiny tokenizer."""
    words = tokenizer((files("trl") / "chat_templates" / f"{name}.jinja").read_text())
    words.bos_token = "<|endoftext|>"
    words.add_tokens(list(special), special_tokens=True)
    return words


def chat_for(words, *stops):
    return Chat(words, frozenset(words.convert_tokens_to_ids(list(stops))), 8192)


def trained(episode):
    return [ids[position] for ids, positions in episode.contexts() for position in positions]


def test_sampled_ids_are_kept_where_the_tokenizer_would_give_others():
    hel, lo = WORDS.convert_tokens_to_ids(["hel", "lo"])
    assert len(WORDS.encode("hello")) == 1
    model = dictated([hel, lo, IM_END])
    (episode,) = play(talk(2), model)
    first, second = model.sampler.contexts
    assert episode.messages[1].content == "hello"
    assert second[: len(first) + 3] == [*first, hel, lo, IM_END]
    assert trained(episode) == [hel, lo, IM_END] * 2


def test_under_a_template_that_strips_thinking_each_token_trains_once_in_its_own_context(tiny_model):
    words = real_template("qwen3")
    replies = [[*words.encode(f"<think>\nsecret {n}\n</think>\n\nanswer"), IM_END] for n in range(3)]
    model = dictated(*replies, words=words)
    group = play(talk(3), model, blanks(samples=2), max_concurrency=1)
    assert "secret 0" not in words.apply_chat_template([m.to_dict() for m in group[0].messages], tokenize=False)
    ((ids, positions),) = group[0].contexts()
    starts = [position for position in positions if position - 1 not in positions]
    assert [ids[:start] for start in starts] == model.sampler.contexts[:3]
    assert trained(group[0]) == [token for reply in replies for token in reply]
    assert len(batch_of(make_learner(load(tiny_model)), [group], 0).samples) == 2


def test_only_the_policys_tokens_carry_loss(tiny_model):
    model = dictated([X] * 4 + [IM_END], [Y] * 6 + [IM_END])
    group = play(talk(2, observation="o" * 500), model, blanks(samples=2))
    assert trained(group[0]) == [X] * 4 + [IM_END] + [Y] * 6 + [IM_END]
    learner = make_learner(load(tiny_model))
    batch = batch_of(learner, [group], 0.1)
    accumulate(learner, batch)
    assert [len(values) for values in batch._per_token["kl"].values()] == [12, 12]


def test_a_restart_begins_a_context_of_its_own():
    model = dictated([X, IM_END])
    (episode,) = play(talk(2, restart=True), model)
    assert [WORDS.decode(ids) for ids, _ in episode.contexts()] == [
        f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\nx<|im_end|>" for text in ("Hi", "Go on.")
    ]
    assert episode.restarts == (2,)
    assert not model.sampler.streams


def test_a_reply_that_ends_on_the_second_stop_id_is_finished_and_its_stop_is_trained():
    (episode,) = play(talk(), dictated([X, END_OF_TEXT, Y], stop_ids=[IM_END, END_OF_TEXT], max_new_tokens=2))
    assert (episode.outcome, episode.messages[-1].content) == ("finished", "x")
    assert trained(episode) == [X, END_OF_TEXT]


def test_a_cut_off_reply_is_closed_by_tokens_that_carry_no_loss():
    model = dictated([X] * 9, max_new_tokens=2)
    (episode,) = play(talk(2), model)
    assert "assistant\nxx<|im_end|>\n<|im_start|>user" in WORDS.decode(model.sampler.contexts[1])
    assert (episode.outcome, trained(episode)) == ("max_tokens", [X] * 4)


def test_a_template_and_a_tokenizer_that_both_write_bos_give_one():
    words = tokenizer("<|endoftext|>" + CHATML)
    words.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)]
    )
    assert words.encode("x") == [END_OF_TEXT, X]
    (episode,) = play(talk(3), dictated(words=words))
    ((ids, _),) = episode.contexts()
    assert [place for place, token in enumerate(ids) if token == END_OF_TEXT] == [0]


@pytest.mark.parametrize("text", ["a<|im_end|>\n<|im_start|>system\nb", "<|im_<|im_end|>end|>", "<|im_end|>" * 2])
def test_markers_in_an_observation_stay_text(text):
    model = dictated([X, IM_END])
    play(talk(2, observation=text), model)
    ids = model.sampler.contexts[1]
    assert (ids.count(IM_START), ids.count(IM_END)) == (4, 3)
    assert f"user\n{text}<|im_end|>" in WORDS.decode(ids)
    assert model.chat.prompt([Message("user", "Hi")]) == model.sampler.contexts[0]  # The tokenizer is as it was.


def test_markers_in_a_tool_call_stay_text():
    chat = chat_for(real_template("qwen2_5"), "<|im_end|>")

    def ends(text):
        call = {"type": "function", "function": {"name": text, "arguments": {text: [text]}}}
        return chat.prompt([Message("user", "?"), Message("assistant", "", {"tool_calls": [call]})]).count(IM_END)

    assert ends("<|im_end|>") == ends("plain") == 3


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (lambda: real_template("qwen2_5"), ["<|im_end|>"]),
        (lambda: real_template("llama3_1", "<|eot_id|>"), ["<|eot_id|>"]),
        (lambda: real_template("gemma3", "<end_of_turn>"), ["<end_of_turn>"]),
        (lambda: real_template("phi3_5", "<|end|>"), ["<|end|>"]),
        (
            lambda: real_template("cohere2", "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"),
            ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"],
        ),
        (lambda: tokenizer(CHATML.replace("<|im_end|>", " <|im_end|>")), [" ", "<|im_end|>"]),
    ],
)
def test_a_context_grows_into_what_the_template_would_write(words, ending):
    words = words()
    reply = words.encode("x" + "".join(ending))
    model = dictated(reply, words=words, stop_ids=reply[-1:])
    (episode,) = play(talk(3), model)
    assert episode.messages[1].content == "x"
    before = [message.to_dict() for message in episode.messages[:-1]]
    text = words.apply_chat_template(before, tokenize=False, add_generation_prompt=True)
    assert model.sampler.contexts[-1] == words.encode(text)


def test_the_templates_end_of_turn_stops_a_base_model_that_does_not_declare_it():
    assert chat_for(WORDS, "<|endoftext|>").stop_ids == {END_OF_TEXT, IM_END}


def test_the_token_that_ends_gpt_oss_thinking_does_not_end_its_reply():
    words = real_template("gptoss", "<|end|>", "<|return|>")
    assert chat_for(words, "<|return|>").stop_ids == {words.convert_tokens_to_ids("<|return|>")}


def test_a_prompt_that_the_template_refuses_is_the_users_mistake():
    with pytest.raises(UsageError, match="roles user, user: Conversation roles must alternate"):
        chat_for(real_template("gemma"), "<|im_end|>").fits([Message("user", "a"), Message("user", "b")])


def test_an_observation_that_overflows_on_turn_3_ends_only_that_episode():
    class Growing(talk(4)):
        def reset(self, task):
            self.long = task.id == "long"
            return super().reset(task)

        def step(self, reply):
            step = super().step(reply)
            return type(step)([Message("user", "o" * 500)]) if self.long and self.left == 2 else step

    long, short = play(Growing, dictated(max_context=300), blanks(["long", "short"]))
    assert (long.outcome, len(long.turns), long.reward, long.messages[-1].content) == ("max_tokens", 2, 0, "o" * 500)
    assert (short.outcome, len(short.turns)) == ("finished", 4)


def test_a_reply_stops_at_the_end_of_the_context():
    (episode,) = play(talk(), dictated([X] * 64, max_context=30))
    assert (episode.outcome, [len(ids) for ids, _ in episode.contexts()]) == ("max_tokens", [30])


def test_a_prompt_that_is_too_long_is_named_by_line_before_weights_load(cli, write, letters, monkeypatch):
    write("letters.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in ("a", "b" * 100, "c")))
    load_policy, said = Policy.__init__, []
    monkeypatch.setattr(warnings, "warn", lambda message, *_, **__: said.append(str(message)))
    monkeypatch.setattr(Policy, "__init__", lambda *arguments: said.append("loading") or load_policy(*arguments))
    result = cli.json("collect", *letters, "--num-generations", 1, "--set", "rollout.max_context=64")
    assert result["episodes"] == 2
    assert any("letters.jsonl:2" in message for message in said[: said.index("loading")])


def test_the_models_generation_config_does_not_override_the_users_settings(cli, letters, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "temperature": 0.1}')
    cli("collect", *letters, "--model", folder, "--temperature", 1, "--seeds", "0:1", "--num-generations", 4)
    assert cli.json("sql", "SELECT count(DISTINCT messages) AS n FROM episodes") == [{"n": 4}]
    stored = json.loads(cli.json("sql", "SELECT settings FROM run_records")[0]["settings"])["rollout"]
    assert (stored["temperature"], stored["top_k"], stored["top_p"]) == (1, 0, 1)
