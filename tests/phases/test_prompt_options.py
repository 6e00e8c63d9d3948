import json
from importlib.resources import files

import pytest
from rollout.rig import Dictated
from tiny import IM_END, tokenizer

from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run
from grpoctl.session.origins.conditions import PROMPTING, sampling_conditions

TEMPLATES = files("trl") / "chat_templates"
SEEN = """
def seen(completions, log_extra):
    log_extra("seen", completions)
    return [0] * len(completions)
"""


def stored(name):
    with open_home() as home:
        return get_run(home, name), list(EpisodeStore(home, name).read())


@pytest.mark.parametrize(
    ("prompt", "reply", "parts"),
    [
        ("6 x 7?", "Not 41.\n</think>\n\n<answer>42</answer>", {"numeric": 1, "think_format": 1, "combined": 1}),
        ([{"role": "user", "content": "6 x 7?"}], "Perhaps 42", {"numeric": 0, "think_format": 0, "combined": 0.5}),
    ],
)
def test_rewards_know_that_the_template_opened_the_thought(cli, write, tiny_model, monkeypatch, prompt, reply, parts):
    sampler = Dictated([[*tokenizer().encode(reply), IM_END]])
    monkeypatch.setattr("grpoctl.session.weights.local_sampler", lambda *_: sampler)
    write("rows.jsonl", json.dumps({"prompt": prompt, "answer": 42}))
    write("own.py", SEEN)
    rewards = [word for name in parts for word in ("--reward", name)]
    model = ["--model", tiny_model, "--chat-template", TEMPLATES / "qwen3_5_think.jinja", "--num-generations", 1]
    cli("collect", *model, "--data", "rows.jsonl", "--reward", "own.py:seen", "--reward", "numeric")
    (episode,) = stored("run1")[1]
    assert episode.parts["numeric"] == parts["numeric"]
    assert episode.info["seen"] == (reply if isinstance(prompt, str) else [{"role": "assistant", "content": reply}])
    cli("rescore", "run1", *rewards, "--reward-arg", "think_format.prefilled=true")
    assert stored("run2")[1][0].parts == parts


@pytest.mark.parametrize("shared", ["true", "false"])
def test_both_local_samplers_take_a_prefill_stop_strings_and_min_p(cli, letters, shared):
    stops = [word for letter in "abcdefghijklmnopqrstuvwxyz" for word in ("--stop", letter)]
    options = ["--seeds", "0", "--max-new-tokens", 99, "--set", f"model.share_prefixes={shared}"]
    cli("collect", *letters, *options, *stops, "--prefill", "abcd")
    episodes = stored("run1")[1]
    assert {(e.outcome, e.reward, e.messages[-1].content[:4]) for e in episodes} == {("finished", 4 / 8, "abcd")}
    assert len({e.turns[0].reply_ids for e in episodes}) > 1
    cli("collect", *letters, *options, *stops, "--set", "rollout.min_p=1")
    assert len({e.turns[0].reply_ids for e in stored("run2")[1]}) == 1


def test_runs_that_were_prompted_differently_are_not_alike(cli, letters):
    options = [
        "--system",
        "Hi.",
        "--prefill",
        "a",
        "--stop",
        "b",
        "--template-arg",
        "c=1",
        "--set",
        "rollout.min_p=0.1",
    ]
    cli("collect", *letters, "--seeds", "0:4")
    assert "never reads" in cli("collect", *letters, "--seeds", "0:4", *options).stderr
    for command in (["compare", "run1", "run2"], ["train", *letters, *options, "--from-run", "run1"]):
        output = " ".join(cli(*command, status=2).output.split())
        assert [key for key in (*PROMPTING, "min_p") if f"{key} is" not in output] == []
    run, _ = stored("run1")
    today = sampling_conditions(run)
    for key in (*PROMPTING, "min_p"):  # As 0.1.0 stored it.
        del run.settings["rollout"][key]
    assert sampling_conditions(run) == today


def test_check_shows_where_a_system_message_goes_that_the_template_refuses(cli, letters):
    result = cli("check", *letters, "--chat-template", TEMPLATES / "gemma.jinja", "--system", "Hi.", "--json")
    assert "user\nHi.\n\nSay" in json.loads(result.stdout)["prompt"]
    assert result.stderr.count("takes no system message") == 1
