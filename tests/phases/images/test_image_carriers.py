"""Images through agents, tools, endpoints and judges."""

import base64
import json
from pathlib import Path

import anthropic
import openai
import pytest
from tiny_vision import picture, png

import grpoctl
from grpoctl import Image, Message
from grpoctl.core.settings import ModelSettings, RolloutSettings
from grpoctl.models.base import describe_base
from grpoctl.session.weights import open_chat

A, B = Image.of(png(0)), Image.of(png(1))


def chat(llm, turns):
    def parts(text, image):
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": image.data_url}}]

    messages = [{"role": "user", "content": parts(*turn)} if isinstance(turn, tuple) else turn for turn in turns]
    with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        return client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content


def responses(llm, turns):
    def parts(text, image):
        return [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": image.data_url}]

    messages = [{"role": "user", "content": parts(*turn)} if isinstance(turn, tuple) else turn for turn in turns]
    with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        return client.responses.create(model=llm.model, input=messages).output_text


def messages(llm, turns):
    def parts(text, image):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image.read()).decode()}
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    messages = [{"role": "user", "content": parts(*turn)} if isinstance(turn, tuple) else turn for turn in turns]
    with anthropic.Anthropic(base_url=llm.anthropic_base_url, api_key=llm.api_key) as client:
        return "".join(b.text for b in client.messages.create(model=llm.model, messages=messages, max_tokens=9).content)


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_an_agent_shows_images_and_another_image_is_another_context(pictures, episodes, ask):
    def agent(task, llm):
        own = Image.of(task["images"][0])
        said = {"role": "assistant", "content": ask(llm, [("What?", own)])}
        ask(llm, [("What?", own), said, ("And this?", B)])
        ask(llm, [("What?", B), said, ("And this?", B)])
        return 1.0

    small = {"seeds": "0", "num_generations": 1, "max_new_tokens": 3}
    grpoctl.collect(model=pictures[1], agent=agent, data="rows.jsonl", **small)
    [episode] = episodes()
    shown = [message.parts for message in episode.messages if message.role == "user"]
    assert shown == [["What?", A], ["And this?", B], ["What?", B], ["And this?", B]]
    first, second = ({id_ for id_ in ids if id_ < 0} for ids, _ in episode.contexts())
    assert (len(first), len(second)) == (40, 20) and second < first


def test_an_agent_that_shows_none_of_its_images_is_told(pictures, caplog):
    def agent(task, llm):
        return len(chat(llm, [{"role": "user", "content": task["prompt"]}]))

    grpoctl.collect(policy="noop", agent=agent, data="rows.jsonl", seeds="0", num_generations=1)
    assert "showed the policy none" in caplog.text


def test_a_tools_image_reaches_a_model_that_sees_and_is_a_note_to_another(seeing_models, tiny_model, caplog):
    asked = [Message("user", "?"), Message("assistant", "!"), Message("tool", "Here.", images=[A])]
    seeing, blind = (
        open_chat(describe_base(ModelSettings(name=name)), RolloutSettings()) for name in (seeing_models(), tiny_model)
    )
    assert sum(id_ < 0 for id_ in seeing.prompt(asked)) == 20 and not caplog.text
    assert "[image content, not shown]Here." in blind.tokenizer.decode(blind.prompt(asked))
    assert "reads only text" in caplog.text


def test_a_class_for_trl_gets_its_rows_files_and_adds_an_image(pictures, episodes):
    class Viewer:
        def reset(self, image, **_):
            return [
                {"type": "text", "text": str(Path(image).read_bytes() == png(0))},
                {"type": "image", "image": picture(1)},
            ]

        def get_reward(self):
            return 1.0

    grpoctl.collect(policy="noop", env=Viewer, data="rows.jsonl", seeds="0", num_generations=1)
    assert episodes()[0].messages[0].parts == [A, "What?True", B]


def test_an_endpoint_and_a_judge_see_the_prompts_image_and_a_tools(pictures, server):
    def zoom():
        """Zoom in."""
        return picture(1)

    def answer(body):
        if body["model"] == "wise":
            return json.dumps({"scores": [{"id": "attempt-1", "score": 1}]})
        call = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": "{}"}}
        return "A cat." if len(body["messages"]) > 1 else {"tool_calls": [call]}

    server.answer = answer
    grpoctl.collect(policy="openai:big", judge="wise", tool=[zoom], data="rows.jsonl", seeds="0", num_generations=1)
    parts = [
        [p for m in body["messages"] if isinstance(m["content"], list) for p in m["content"]]
        for body in server.requests
    ]
    seen = [[Image.of(part["image_url"]["url"]) for part in each if "image_url" in part] for each in parts]
    assert seen == [[A], [A, B], [A, B]]
