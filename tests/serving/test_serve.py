import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_vllm
import httpx
import pytest
from gateway_clients import CLIENTS, Chat
from rollout.rig import dictated
from tiny import IM_END, tokenizer

import grpoctl
from grpoctl.rollout.gateway.server import listening
from grpoctl.rollout.samplers.tree_sampler import TreeSampler
from grpoctl.rollout.serving.batcher import Batcher
from grpoctl.rollout.serving.responder import LiveResponder

ECHO = """
import grpoctl

class Echo(grpoctl.Env):
    def tasks(self, split):
        return [grpoctl.Task(f"{split} {n}") for n in range(3)]

    def reset(self, task):
        self.turns = 0
        return [grpoctl.Message("user", task.id)]

    def step(self, reply):
        self.turns += 1
        reward = sum("a" <= c <= "z" for c in reply.content)
        return grpoctl.Step([grpoctl.Message("user", "More.")] * (self.turns < 3), reward=reward, done=self.turns == 3)
"""
CALL = '<tool_call>{"name":"f","arguments":{"n":1}}</tool_call>'
TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def trained(cli, write, tiny_model):
    prompting = ["--system", "Be brief.", "--prefill", "So", "--stop", "e", "--template-arg", "mood=calm"]
    sizes = ["--steps", 1, "--groups-per-step", 1, "--max-new-tokens", 12, "--learning-rate", 0.05]
    model = ["--model", tiny_model, "--chat-template", write("t.jinja", TEMPLATE), "--set", "eval.eval_steps=0"]
    cli("train", "--env", write("echo.py", ECHO) + ":Echo", "--name", "tuned", *model, *prompting, *sizes)


@pytest.fixture
def url(home, tiny_model):
    with grpoctl.serving(model=tiny_model, port=0, max_concurrency=4) as served:
        yield served["anthropic_base_url"]


def post(url, headers=None, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8} | fields
    return httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, trust_env=False, timeout=60)


def said(url, **fields):
    return post(url, **fields).raise_for_status().json()["choices"][0]["message"]["content"]


def test_a_greedy_conversation_is_the_runs_eval_episode_in_every_dialect(cli, trained):
    def replies(ref):
        run = cli.json("eval", ref)["run"]
        rows = grpoctl.sql(f"SELECT task_id, messages FROM episodes WHERE run = '{run}' ORDER BY task_id")
        return {
            r["task_id"]: [m["content"] for m in json.loads(r["messages"]) if m["role"] == "assistant"] for r in rows
        }

    expected, runs = replies("tuned@last"), len(grpoctl.runs()) + 1
    assert len(expected) == 3 and expected != replies("tuned@0")
    Path("echo.py").unlink()  # Serving needs no environment.
    with grpoctl.serving("tuned@last", port=0) as served:
        assert served["model"] == "tuned@1"
        for dialect, (task, wanted) in zip(CLIENTS, expected.items(), strict=True):
            for stream in (False, True):
                client = dialect(served["anthropic_base_url"])
                length = {"max_output_tokens" if dialect.path == "/v1/responses" else "max_tokens": 12}
                got = [
                    client.say(text).ask(stream, extra_body={"temperature": 0}, **length).text
                    for text in (task, "More.", "More.")
                ]
                assert got == wanted
        assert [model.id for model in Chat(served["anthropic_base_url"]).api.models.list()] == ["tuned@1"]
    assert len(grpoctl.runs()) == runs


def test_requests_obey_their_own_sampling_whatever_shares_their_batch(url, home):
    asked = [{"seed": 1}, {"seed": -2}, {"seed": 1, "temperature": 0.3}, {"temperature": 0}, {"top_k": 1}]
    asked += [{"top_p": 0}, {"temperature": 1e-40}, {"min_p": 1}, {"seed": 1, "top_k": -1}]
    alone = [said(url, max_tokens=30, **fields) for fields in asked]
    assert len(set(alone[:4])) == 4
    assert alone[3:] == [alone[3]] * 5 + [alone[0]]
    with ThreadPoolExecutor(18) as pool:
        assert list(pool.map(lambda fields: said(url, max_tokens=30, **fields), asked * 2)) == alone * 2
    assert said(url) != said(url)
    stop = next(c for c in alone[0][5:] if c.isascii())
    assert said(url, seed=1, max_tokens=30, stop=[stop]) == alone[0].partition(stop)[0]
    assert not home.exists()


def test_bad_requests_get_400_and_the_next_is_answered(url):
    long = [{"role": "user", "content": "x" * 9000}]
    for fields in ({"temperature": -1}, {"top_p": 2}, {"top_k": -5}, {"messages": long}, {"messages": []}):
        assert post(url, **fields).status_code == 400, fields
    assert post(url, top_k=10**9, temperature=2, max_tokens=3).json()["usage"]["completion_tokens"] == 3


def test_a_stream_begins_before_its_reply_ends_and_hanging_up_frees_the_slot(home, tiny_model, monkeypatch):
    requests, submit = [], TreeSampler.submit
    monkeypatch.setattr(TreeSampler, "submit", lambda self, request: requests.append(request) or submit(self, request))
    with grpoctl.serving(model=tiny_model, port=0, max_concurrency=1, settings={"rollout.ignore_eos": True}) as served:
        client = Chat(served["anthropic_base_url"]).say("Hi")
        with client.api.chat.completions.create(model="m", messages=client.history, max_tokens=8000, stream=True) as s:
            assert any(chunk.choices[0].delta.content for chunk in s)
        assert client.ask(max_tokens=2).reply_tokens == 2
    assert len(requests[0].ids) < 8000


def test_without_a_key_web_pages_are_refused(url):
    pages = [{"Origin": "https://pages.example"}, {"Origin": "null"}, {"Host": "pages.example"}, {}]
    assert [post(url, headers).status_code for headers in pages] == [403, 403, 403, 200]


def test_with_a_key_only_that_key_is_answered(home, tiny_model, monkeypatch):
    monkeypatch.setenv("DOOR", "open-sesame-1234")
    with grpoctl.serving(model=tiny_model, port=0, api_key_variable="DOOR") as served:
        url, keys = served["anthropic_base_url"], [b"open-sesame-123", "ö".encode(), b"open-sesame-1234"]
        assert [post(url, {"x-api-key": key}).status_code for key in keys] == [401, 401, 200]
        assert post(url).status_code == httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", ""], "needs a key"),
        (["--host", "::"], "needs a key"),
        (["--host", "localhost.example"], "needs a key"),
        (["--api-key-variable", "the-key-itself"], "unset or empty"),
        (["nothing"], "Unknown run or folder"),
        (["--set", "grpo.beta=1"], "grpo.beta has no effect"),
    ],
)
def test_mistakes_are_refused_before_anything_listens_or_loads(cli, monkeypatch, arguments, message):
    monkeypatch.setattr("grpoctl.api.serving.over_http", None)
    error = cli.json("serve", "--model", "none", *arguments, status=2)["error"]
    assert message in error
    assert "the-key-itself" not in error


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "Cannot listen" in cli.json("serve", "--model", "none", "--port", taken.getsockname()[1], status=2)["error"]
        )


def test_a_run_without_a_model_is_refused(cli):
    cli("collect", "--env", "extract", "--policy", "expert", "--seeds", 0, "--name", "scripted")
    assert "scripted was played by expert" in cli.json("serve", "scripted", status=2)["error"]


def test_a_bare_serve_takes_the_latest_training_run_and_sigterm_ends_it(cli, trained, monkeypatch):
    def terminate(served):
        assert said(served["anthropic_base_url"]).startswith("So")
        print(served["model"])
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr("grpoctl.cli.serving._print_serving", terminate)
    assert cli("serve", "--port", 0).stdout.startswith("tuned@")
    assert not {"sampler", "http"} & {thread.name for thread in threading.enumerate()}


def test_a_server_gets_the_checkpoint_and_samples_what_the_local_sampler_does(cli, letters, tiny_model):
    cli("train", *letters, "--steps", 1, "--learning-rate", 0.05, "--holdout", 0)
    server = fake_vllm.FakeServer(tiny_model)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        replies = []
        for options in ({"server": [server.url]}, {}, {"ref": "run1@0"}):
            with grpoctl.serving(port=0, **options) as served:
                replies.append(said(served["anthropic_base_url"], temperature=0))
    finally:
        server.shutdown()
        server.server_close()
    assert replies[0] == replies[1] != replies[2]
    assert server.loaded and list(server.models) == ["base"]


@pytest.mark.parametrize("dialect", CLIENTS)
def test_a_tools_result_follows_the_very_ids_that_called_it(dialect):
    words = tokenizer()
    spelt = [*map(words.convert_tokens_to_ids, ["hel", "lo"]), *words.encode(CALL), IM_END]
    model, batcher = dictated(spelt, [*words.encode("Done."), IM_END], max_new_tokens=99), Batcher(2)
    responder = LiveResponder(model, None, batcher)
    with listening(lambda _: responder) as url, batcher.running(model.sampler):
        client = dialect(url, tools=[{"name": "f", "description": "", "parameters": {"type": "object"}}])
        first = client.say("Go").ask(stream=True)
        client.answer([(first.calls[0], "7")])
        assert (first.text, first.calls[0].arguments, client.ask(stream=True).text) == ("hello", {"n": 1}, "Done.")
    before, after = model.sampler.contexts
    assert after[: len(before) + len(spelt)] == before + spelt
