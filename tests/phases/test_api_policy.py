import json
import re

import pytest
from chat_server import KEY

API = ["--policy", "openai:big", "--num-generations", 1]
ONCE = ["--set", "api.retries=0", "--set", "rollout.retries=0"]


def test_an_api_model_is_a_baseline_with_the_runs_sampling_settings(cli, server):
    options = ["--seeds", "0:3", "--max-new-tokens", 9, "--set", "rollout.top_p=0.5"]
    result = cli.json("eval", *API, *options, "--set", 'api.extra_body={"seed": 4, "top_p": null}')
    assert (result["episodes"], result["errors"], result["mean_reward"]) == (3, 0, 0)
    sent = {key: value for key, value in server.requests[0].items() if key != "messages"}
    assert sent == {"model": "big", "temperature": 0, "max_completion_tokens": 9, "seed": 4}
    assert cli.json("runs")[0]["model"] == "openai:big"
    cli("eval", *API, *options, "--temperature", 1)
    assert "temperature is 0.0 against 1.0" in cli("compare", "run1", "run2", status=2).output


def test_tool_calls_go_both_ways_and_feed_sft(cli, server, tiny_model):
    def answer(body):
        *_, before, last = body["messages"]
        if last["role"] == "tool":
            assert last["tool_call_id"] == before["tool_calls"][0]["id"]
            return f"<answer>{last['content']}</answer>"
        assert len(body["tools"]) == 6 and "tools" not in body["messages"][0]
        arguments = json.dumps({"matrix": json.loads(re.search(r"\[\[.*\]\]", last["content"])[0])})
        function = {"name": "matrix_transpose", "arguments": arguments}
        return {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": function}]}

    server.answer = answer
    assert cli.json("collect", "--recipe", "linalg-small", *API, "--seeds", "0,6")["success_rate"] == 1
    assert cli.json("sft", "--from-run", "run1", "--model", tiny_model, "--holdout", 0, "--steps", 1)["examples"] == 2


def test_rate_limits_time_outs_and_server_errors_are_retried(cli, server):
    server.faults = [429, "slow", 503]
    result = cli.json("collect", *API, "--seeds", "0", "--set", "api.timeout=1", "--set", "rollout.retries=0")
    assert (result["errors"], len(server.requests)) == (0, 4)


@pytest.mark.parametrize("fault", [429, 500, 400, "empty"])
def test_a_request_that_fails_is_an_error_without_the_key_and_is_played_on_resume(cli, server, fault):
    server.faults = [fault]
    output = cli("collect", *API, *ONCE, "--seeds", "0:3").output + cli("show", "run1", "--errors").output
    assert "EndpointError" in output and KEY not in output
    assert cli.json("sql", "SELECT count(*) AS n FROM episodes WHERE reward IS NULL") == [{"n": 1}]
    assert (cli.json("resume", "run1")["errors"], len(server.requests)) == (0, 4)


@pytest.mark.parametrize("fault", ["length", "overflow"])
def test_running_out_of_tokens_is_the_policys_outcome(cli, server, fault):
    server.faults = [fault]
    assert cli.json("collect", *API, "--seeds", "0")["outcomes"] == {"max_tokens": 1}


def test_requests_in_flight_are_bounded(cli, server):
    server.delay = 0.1
    cli("collect", *API, "--seeds", "0:12", "--set", "api.max_concurrency=3")
    assert 1 < server.most_in_flight <= 3


def test_keys_are_neither_stored_nor_shown(cli, server, monkeypatch):
    server.answer = lambda body: f"Your key is {KEY}."
    cli("collect", *API, "--seeds", "0")
    for option in (f"api.base_url=http://me:{KEY}@127.0.0.1/v1", f"api.base_url={server.url}?key={KEY}"):
        assert KEY not in cli("collect", *API, "--set", option, status=2).output
    assert KEY not in cli("collect", *API, "--set", f"api.key_variable={KEY}", status=2).output
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-key")
    output = cli("collect", *API, "--seeds", "0", status=2).output
    assert "refuses big" in output and "sk-another-key" not in output
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr("openai.OpenAI", None)  # No client may be made for the default host.
    assert "needs a key in $OPENAI_API_KEY" in cli("collect", *API, status=2).output


def test_an_api_model_is_sent_the_prompting_that_it_can_honour(cli, server):
    options = ["--seeds", "0", "--stop", "lo", "--template-arg", "enable_thinking=false", "--set", "rollout.min_p=0.1"]
    cli("collect", *API, *options)
    wanted = {"stop": ["lo"], "min_p": 0.1, "chat_template_kwargs": {"enable_thinking": False}}
    assert wanted.items() <= server.requests[0].items()
    assert "Drop --prefill" in cli("collect", *API, "--seeds", "0", "--prefill", "{", status=2).output
