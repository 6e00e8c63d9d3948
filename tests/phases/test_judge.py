import json

import pytest
from chat_server import KEY

DIGITS = """
    import itertools
    from grpoctl import Env, Message, Step, Task

    class Digits(Env):
        def tasks(self, split):
            return [Task(f"{split}{n}", {"answer": n}) for n in range(8)]

        def reset(self, task):
            return [Message("user", f"Say a digit for {task.id}.")]

        def step(self, reply):
            return Step(reward=2.0, done=True)

    counter = itertools.count()

    def say(messages):
        return str(next(counter) % 4)
"""


def attempts(body):
    return json.loads(body["messages"][1]["content"])["attempts"]


def verdict(body, score=lambda text: int(text) / 10, wrap="{}"):
    """The entries come back in another order than they were sent in."""
    said = [(attempt["id"], attempt["messages"][0]["content"]) for attempt in reversed(attempts(body))]
    scores = [{"id": id_, "explanation": f"It said {text}.", "score": score(text)} for id_, text in said]
    return wrap.format(json.dumps({"scores": scores}))


def too_few(body):
    return json.dumps({"scores": json.loads(verdict(body))["scores"][1:]})


def repeated(body):
    return json.dumps({"scores": json.loads(verdict(body))["scores"][:1] * len(attempts(body))})


@pytest.fixture
def judged(write, server):
    server.answer = verdict
    write("digits.py", DIGITS)
    playing = ["--policy", "digits.py:say", "--num-generations", 4, "--max-concurrency", 1]
    return ["collect", "--env", "digits.py:Digits", *playing, "--judge", "wise"]


def rewards(cli, run="run1"):
    query = f"SELECT json_extract(messages, '$[1].content') AS said, reward FROM episodes WHERE run = '{run}'"
    return {(row["said"], row["reward"]) for row in cli.json("sql", query)}


def test_a_group_is_one_shuffled_request_whose_scores_are_matched_by_id(cli, server, judged):
    server.answer = lambda body: verdict(body, wrap="<think>{{Hm.}}</think>```json\n{}\n```")
    cli(*judged)
    assert rewards(cli) == {("0", 0), ("1", 0.1), ("2", 0.2), ("3", 0.3)}
    assert len(server.requests) == 8
    assert len({"".join(a["messages"][0]["content"] for a in attempts(body)) for body in server.requests}) > 3
    [shown] = cli.json("show", "run1")["episodes"]
    assert (shown["parts"], shown["info"]) == ({"judge": 0, "before_judge": 2}, {"judge_explanation": "It said 0."})


def test_each_episode_can_be_judged_alone_and_added_with_a_rubric_and_a_reference(cli, server, judged, write):
    settings = [
        "mode=episode",
        "combine=add",
        "weight=10",
        f"rubric={write('r.txt', 'Big is good.')}",
        "columns=answer",
    ]
    cli(*judged, "--seeds", "5", *(word for setting in settings for word in ("--set", f"judge.{setting}")))
    assert rewards(cli) == {("0", 2), ("1", 3), ("2", 4), ("3", 5)}
    assert [len(attempts(body)) for body in server.requests] == [1] * 4
    system, user = (message["content"] for message in server.requests[0]["messages"])
    assert "Big is good." in system and json.loads(user)["reference"] == {"answer": 5}
    assert "no file rubric.txt" in cli(*judged, "--set", "judge.rubric=rubric.txt", status=2).output
    assert "Did you mean 'answer'" in cli(*judged, "--set", "judge.columns=anser", status=2).output


def test_no_verdict_is_asked_for_twice(cli, server, judged):
    cli(*judged, "--seeds", "0:2", "--num-generations", 8)
    cli(*judged, "--seeds", "0:2")
    assert [len(attempts(body)) for body in server.requests] == [4, 4]
    assert rewards(cli, "run2") == rewards(cli)
    cli(*judged, "--seeds", "0:2", "--set", "judge.rubric=Small is good.")
    assert len(server.requests) == 4
    assert "judge.rubric" in cli("compare", "run2", "run3", status=2).output


def test_passing_faults_are_retried(cli, server, judged):
    server.faults = [429, "slow", lambda body: "A fine effort!", too_few]
    assert cli.json(*judged, "--seeds", "0", "--set", "api.timeout=1")["mean_reward"] == pytest.approx(0.15)
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    "fault",
    [
        *(too_few, repeated, lambda body: "7/10", 500, "empty"),
        *(lambda body, bad=bad: verdict(body, lambda _: bad) for bad in (7, -0.1, "0.5", True, None, float("nan"))),
    ],
)
def test_a_failed_verdict_is_an_error_and_a_resume_asks_only_for_that_one(cli, server, judged, fault):
    server.faults = [fault]
    result = cli.json(*judged, "--seeds", "0:2", "--set", "rollout.retries=0", "--set", "api.retries=0")
    assert (result["errors"], result["scored"]) == (4, 4)
    assert "The judge gave no verdict" in cli("show", "run1", "--errors").output
    assert (cli.json("resume", "run1")["mean_reward"], len(server.requests)) == (pytest.approx(0.15), 3)


def test_a_judge_alone_is_a_reward_that_trains(cli, server, letters):
    server.answer = lambda body: verdict(body, lambda text: min(sum("a" <= c <= "z" for c in text) / 8, 1))
    options = [*letters[:4], *letters[6:], "--judge", "openai:wise", "--base-url", server.url]
    result = cli.json("train", *options, "--steps", 14, "--learning-rate", 0.02, "--holdout", 0.2)
    assert result["difference"]["verdict"] == "better"
    assert cli.json("check", *options)["passed"]


def test_a_rescore_takes_a_judge_on_and_off(cli, judged, server):
    cli(*judged[:-2])
    assert cli.json("rescore", "run1", "--judge", "wise")["mean_reward"] == pytest.approx(0.15)
    assert cli.json("rescore", "run2", "--set", "judge.combine=add")["mean_reward"] == pytest.approx(2.15)
    asked = len(server.requests)
    assert "judge" not in cli.json("rescore", "run2", "--reward", "length")["parts"]
    assert len(server.requests) == asked == 8


def test_an_inherited_judge_stays_at_its_endpoint(cli, server, judged):
    cli(*judged, "--seeds", "0")
    cli("collect", "--adapter", "run1", "--seeds", "1", "--base-url", f"{server.url}/elsewhere")
    assert cli.json("show", "run2")["settings"]["judge"]["base_url"] == server.url


def test_a_judge_has_its_own_endpoint_key_and_fields(cli, server, judged, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-host")
    server.path = "/v1/own/chat/completions"
    own = [f"base_url={server.url}/own", "key_variable=JUDGE_KEY", 'extra_body={"temperature": 0}']
    cli(*judged, "--seeds", "0", *(word for setting in own for word in ("--set", f"judge.{setting}")))
    assert server.requests[0]["temperature"] == 0
    server.faults = [404]
    refused = cli(*judged, "--seeds", "1", "--set", f"judge.{own[0]}", "--set", f"judge.{own[1]}", status=2)
    assert f"{server.url}/own" in refused.output


@pytest.mark.parametrize("rubric", ["Brevity", "Correct?", "helpful/harmless", "~concise", "回答是否正确。" * 20])
def test_a_rubric_needs_no_space(cli, server, judged, rubric):
    cli(*judged, "--seeds", "5", "--set", f"judge.rubric={rubric}")
    assert rubric in server.requests[0]["messages"][0]["content"]


def test_a_rubric_that_is_written_like_a_path_must_be_a_file_with_text(cli, server, judged, write):
    for rubric in ("rubrics/tone.md", "./rubric", "~/no such rubric", write("empty", "\n")):
        assert rubric in cli(*judged, "--set", f"judge.rubric={rubric}", status=2).stderr
