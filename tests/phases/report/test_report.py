import csv
import json
import math
import re
import tracemalloc
from pathlib import Path

import PIL.Image
import pytest
from stored_runs import episode, live_run, store_run

import grpoctl
from grpoctl import Message
from grpoctl.core.episode import Turn
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.files import stored_files
from grpoctl.registry.home import open_home
from grpoctl.reporting.page import chart_library

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1+1", " =1+1"]


def groups_in(path):
    stored = json.loads(re.search(r'id="stored">(.*?)</script>', Path(path).read_text())[1])
    return [group for run in stored["each"].values() for group in run["groups"]]


def browse(*runs, **options):
    return groups_in(grpoctl.report(*runs, tokens=False, **options)["files"]["report"])


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scoring(wins, tasks=12):
    return [episode(task, float(task < wins), success=task < wins) for task in range(tasks)]


def test_a_report_is_stored_with_its_run_and_so_are_its_plots(cli):
    store_run("a", scoring(2))
    store_run("b", scoring(10))
    cli("report", "b", "--out", "b.html")
    path = Path(cli.json("report", "a", "b")["files"]["report"])
    with open_home() as home:
        stored = stored_files(home, "b")
    assert sorted(file.kind for file in stored) == ["plot", "plot", "report"]
    assert all(file.intact() for file in stored) and path in [file.path for file in stored]


def test_verdicts_are_corrected_for_the_number_of_runs(cli):
    for name, wins in (("a", 2), ("b", 8), ("c", 2)):
        store_run(name, scoring(wins))
    (alone,) = cli.json("report", "a", "b")["comparisons"]
    corrected, _ = cli.json("report", "a", "b", "c")["comparisons"]
    assert (alone["delta"], alone["gained"], alone["verdict"]) == (0.5, 6, "better")
    assert (alone["p_value"], corrected["p_value"], corrected["verdict"]) == (2 / 2**6, 4 / 2**6, "unclear")


def test_there_is_no_verdict_where_it_would_not_be_fair(cli):
    store_run("a", scoring(0))
    store_run("hotter", scoring(12), settings={"rollout.temperature": 1.5})
    store_run("elsewhere", [episode(99, 1.0)])
    with live_run("live", scoring(12)):
        pairs = cli.json("report", "a", "hotter", "elsewhere", "live")["comparisons"]
    assert [pair["verdict"] for pair in pairs] == [None] * 3
    for pair, reason in zip(pairs, ["temperature is 1.0 against 1.5", "share no", "live is running"], strict=True):
        assert reason in pair["caveats"][0]


def test_a_report_plays_nothing_but_uses_what_compare_played(cli, two_turns):
    cli("collect", *two_turns, "--seeds", "0:3", "--num-generations", 2)
    cli("train", *two_turns, "--steps", 1, "--groups-per-step", 1, "--num-generations", 2)
    resets = Path("resets").read_text()
    between, own = cli.json("report", "run1", "run2", "--no-tokens")["comparisons"]
    assert Path("resets").read_text() == resets and len(cli.json("runs")) == 2
    assert between["verdict"] is None and own["delta"] == cli.json("compare", "run2")["delta"]
    compared = cli.json("compare", "run1", "run2")
    between, _ = cli.json("report", "run1", "run2", "--no-tokens")["comparisons"]
    assert all(between[key] == compared[key] for key in ("tasks", "mean_a", "mean_b", "verdict"))
    assert "played these tasks in run3" in between["caveats"][0]


def test_a_rescored_training_run_is_reported_as_training(cli, letters, write):
    cli("train", *letters, "--steps", 1, "--groups-per-step", 1, "--num-generations", 2)
    result = cli.json(
        "rescore", "run1", "--reward", write("size.py", "def size(completion): return len(completion)") + ":size"
    )
    (pair,) = cli.json("report", "run2", "--no-tokens")["comparisons"]
    assert pair["mean_a"] == pytest.approx(result["start"]["mean_reward"]) and pair["mean_a"] > 1


@pytest.mark.parametrize("kind", ["collect", "train", "dpo"])
@pytest.mark.parametrize("episodes", [[], [episode(0, 0.5, graded=False)], [episode(0, None, outcome="error")]])
def test_a_run_that_was_killed_before_any_score_has_a_report(cli, kind, episodes):
    with live_run("run1", episodes, kind):
        pass
    result = cli.json("report", "run1", "--out", "a.html", "--summary-out", "a.csv")
    assert [member["reward"] for group in groups_in("a.html") for member in group["members"]] == [None] * len(episodes)
    assert result["runs"][0]["status"] == rows_of("a.csv")[0]["status"] == "interrupted"


def test_a_live_training_run_is_judged_on_its_last_whole_validation(cli, home):
    passes = {0: [0, 0], 10: [1, 0], 20: [1]}
    episodes = [episode(n, r, step=step, split="val") for step in passes for n, r in enumerate(passes[step])]
    with live_run("run1", episodes, "train", {"val/reward": {0: 0, 10: 0.5}}):
        (pair,) = cli.json("report", "run1", "--out", "a.html")["comparisons"]
    assert (pair["b"], pair["delta"], pair["verdict"]) == ("run1@10", 0.5, None)
    assert not list(home.rglob("*.png"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.5 / math.sqrt(0.5)),
        ({"grpo.advantage": "leave_one_out", "grpo.scale_rewards": "none"}, 1),
        ({"grpo.scale_rewards": "batch"}, 0.5 / math.sqrt(2)),  # Of 0, 1, 0, 3: the group that tied was replaced.
    ],
)
def test_advantages_are_those_of_the_runs_own_settings(home, settings, expected):
    rewards = [[0, 1], [9, 9], [0, 3]]
    episodes = [episode(task, r, step=1, sample=n) for task in range(3) for n, r in enumerate(rewards[task])]
    episodes.append(episode(0, None, step=1, sample=2, outcome="error"))
    store_run("run1", episodes, "train", settings={"train.groups_per_step": 2} | settings)
    *advantages, of_the_error = [member["advantage"] for member in browse("run1")[0]["members"]]
    assert advantages == pytest.approx([-expected, expected], rel=1e-3) and of_the_error is None


def test_stored_advantages_are_shown_and_only_a_step_without_any_has_them_computed(home):
    places = [(step, task, sample) for step in (1, 2) for task in (0, 1) for sample in (0, 1)]
    episodes = [episode(task, float(sample), step=step, sample=sample) for step, task, sample in places]
    with live_run("run1", episodes, "train", settings={"grpo.scale_rewards": "none"}) as opened:
        EpisodeStore(opened, "run1").set_advantages(2, {(1, 0): -7.0, (1, 1): 7.0})
    shown = [[member["advantage"] for member in group["members"]] for group in browse("run1")]
    assert shown == [[-0.5, 0.5], [-0.5, 0.5], [None, None], [-7, 7]]


def test_a_few_transcripts_cover_the_run_and_its_rare_events(home):
    odd = {301: {"outcome": "error", "reward": None}, 303: {"info": {"tampering": ["x"]}}, 305: {"reward": -1}}
    store_run(
        "run1", [episode(step, **{"reward": 0.5, "step": step} | odd.get(step, {})) for step in range(1, 1001)], "train"
    )
    steps = [group["step"] for group in browse("run1", max_episodes=40)]
    assert len(steps) == 40 and {1, 301, 303, 305, 1000} <= set(steps)
    assert {step // 100 for step in steps} >= set(range(10))
    assert browse("run1", max_episodes=0) == []


def test_errors_and_held_out_failures_are_kept_before_the_failures_of_training(home):
    places = [(step, sample) for step in range(1, 51) for sample in range(8)]
    episodes = [episode(step, n % 2, step=step, sample=n, success=n % 2 == 1) for step, n in places]
    episodes += [episode(step, None, step=step, sample=8, outcome="error") for step in range(1, 31)]
    episodes += [episode(task, 0.0, step=20, split="val", success=task != 13) for task in range(20)]
    store_run("run1", episodes, "train")
    held = [
        (group["split"], member["marks"]) for group in browse("run1", max_episodes=60) for member in group["members"]
    ]
    assert len(held) == 60 and ("val", ["failure"]) in held and held.count(("train", ["failure"])) == 30
    assert ("train", ["success", "signal"]) in held


def test_every_failure_is_kept_if_all_fit(home):
    played = [episode(step, n, step=step, sample=n, success=n > 0) for step in range(1, 20) for n in range(4)]
    store_run("run1", played, "train")
    held = [member["reward"] for group in browse("run1", max_episodes=20) for member in group["members"]]
    assert (len(held), held.count(0)) == (20, 19)


def test_huge_transcripts_leave_the_page_small(home):
    messages = tuple(Message("assistant", f"<{turn}>" + "<" * 600) for turn in range(100))
    store_run("run1", [episode(task, 1.0, messages=messages, info={"log": "x" * 10**5}) for task in range(60)])
    path = grpoctl.report("run1", tokens=False)["files"]["report"]
    text = json.dumps(groups_in(path)[0])
    assert 5e6 < Path(path).stat().st_size - len(chart_library()) < 6.2e6
    assert all(part in text for part in ("<0>", "<99>", "39 messages left out", "characters left out"))


def test_images_beyond_a_reports_room_are_left_out_and_held_out_ones_kept(home, monkeypatch):
    asked = [Message("user", "Which colour?", images=[PIL.Image.new("L", (4, 4), grey)]) for grey in range(3)]
    splits = ["train", "train", "val"]
    store_run("a", [episode(n, 1.0, messages=(asked[n],), split=splits[n]) for n in range(3)], "train")
    urls = [message.images[0].data_url for message in asked]
    monkeypatch.setattr("grpoctl.phases.results.report_page.IMAGE_BYTES", len(urls[0] + urls[2]))
    page = Path(grpoctl.report("a", tokens=False)["files"]["report"]).read_text()
    assert [url in page for url in urls] == [True, False, True]


def test_a_large_group_keeps_its_best_and_worst(home):
    store_run("run1", [episode(0, n % 40, sample=n) for n in range(40)])
    (group,) = browse("run1")
    assert [member["reward"] for member in group["members"]] == [*range(8), *range(32, 40)] and group["size"] == 40


def test_the_summary_holds_each_result_and_its_comparison(cli):
    store_run("a", scoring(2))
    store_run("b", scoring(9), metrics={"reply_tokens": {0: 7}})
    for suffix in ("csv", "json"):
        assert list(cli.json("report", "a", "b", "--summary-out", f"new/s.{suffix}")["files"]) == ["summary"]
    a, b = rows_of("new/s.csv")
    assert (a["baseline"], b["baseline"], b["mean_reward"], b["gained"], b["verdict"]) == (
        "",
        "a",
        "0.75",
        "7",
        "better",
    )
    run = json.loads(Path("new/s.json").read_text())["runs"][1]
    assert (run["results"][0]["success_rate"], run["metrics"]) == (0.75, {"reply_tokens": [[0, 7]]})


def test_episodes_are_exported_whole_as_strict_json(cli):
    text = "\x1b[2J\u2028\ud800 é"
    turns = (Turn((1,), (2, 3), (-0.1, -0.2)), Turn((4,), (5,), (-0.3,)))
    store_run("a", [episode(1, 0.5, text, info={"odd": math.nan}, turns=turns), episode(0, 0.5, graded=False)])
    store_run("b", scoring(1))
    cli("report", "a", "--episodes-out", "a.jsonl", "--out", "a.html", "--no-tokens")
    waiting, done = (json.loads(line, parse_constant=pytest.fail) for line in Path("a.jsonl").read_text().splitlines())
    assert (waiting["reward"], done["reward"], done["reply_tokens"], done["info"]) == (None, 0.5, 3, {"odd": None})
    assert done["messages"][1] == {"role": "assistant", "content": text}


def test_exporting_holds_one_episode_at_a_time(home):
    with live_run("run1") as opened:
        EpisodeStore(opened, "run1").add(*(episode(task, 1.0, "x" * 20_000) for task in range(300)))
    export = grpoctl.report
    tracemalloc.start()
    export("run1", episodes_out="a.jsonl")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < Path("a.jsonl").stat().st_size / 10


def test_formulas_and_escapes_stay_text_in_csv(cli):
    replies = [*FORMULAS, '</script>,"[red]\n\x1b[2J']
    store_run("run1", [episode(n, -1.0, reply, parts={"=part": 1}) for n, reply in enumerate(replies)], model="=model")
    cli("report", "run1", "--episodes-out", "e.csv", "--summary-out", "s.csv")
    rows = rows_of("e.csv")
    assert [row["reply"] for row in rows] == [*(f"'{text}" for text in FORMULAS), '</script>,"[red]\n\\x1b[2J']
    assert (rows[0]["reward"], rows_of("s.csv")[0]["model"]) == ("-1.0", "'=model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run2"], "Did you mean 'run1'"),
        (["--out", "home/registry.db"], "ends in .html"),
        (["--episodes-out", "e.json"], "ends in .jsonl or .csv"),
        (["--summary-out", "a.csv", "--episodes-out", "./a.csv"], "its own file"),
        (["--out", "home/registry.db/a.html"], "is not a folder"),
        (["--max-episodes", "-1"], "0 or more"),
    ],
)
def test_bad_input_is_named(cli, arguments, message):
    store_run("run1")
    assert message in cli("report", "run1", *arguments, status=2).stderr
