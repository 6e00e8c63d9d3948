"""What only the live page does, and what its server refuses."""

import json
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from stored_runs import episode, live_run, store_run

from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import record_metrics
from grpoctl.registry.runs import get_run, update_run
from grpoctl.web.questions import ANSWERS, Asked, Question


@pytest.fixture
def client(url, home):
    with httpx.Client(base_url=url, trust_env=False) as client:
        yield client


def test_a_run_shows_as_it_starts_moves_on_and_is_killed(view, home):
    viewer = view().open("")
    assert "no runs yet" in viewer.texts(".notice")[0] and not home.exists()
    with live_run("a", kind="train", metrics={"reward": [0.25]}) as opened:
        viewer.click(".run >> text=/^a$/")
        record_metrics(opened, "a", 2, {"reward": 0.5, "kl": 0.125})
        viewer.page.wait_for_selector("text=KL from the starting policy")
        assert viewer.settle().traces("Reward")[0]["y"] == [0.25, 0.5] and viewer.texts(".step") == ["step 2 of 100"]
        viewer.click(".tabs >> text=Episodes")
        EpisodeStore(opened, "a").add(episode(0, 1.0, "Just played.", step=3))
        viewer.page.wait_for_selector("text=Just played.")
    viewer.page.wait_for_selector(".badge.interrupted")


def test_picked_runs_are_overlaid_and_zoom_together(view):
    curves = {"a": [step / 100 for step in range(30)], "b": [1 - step / 100 for step in range(30)]}
    store_run("a", kind="train", metrics={"reward": curves["a"], "loss": curves["a"], "step_seconds": [2]})
    store_run("other")
    store_run("b", kind="train", metrics={"reward": curves["b"]}, parent="a", parent_step=3)
    viewer = view().open("")
    assert viewer.texts(".name a") == ["a", "b", "other"] and "from a@3" in viewer.texts(".child")[0]
    viewer.click("[aria-label='Compare a']").click("[aria-label='Compare b']").click("text=Compare 2 runs")
    assert {line["run"]: line["y"] for line in viewer.traces("Reward")} == curves

    points = viewer.page.get_by_role("img", name="Loss").locator(".point")
    points.nth(9).drag_to(points.nth(19), force=True, steps=5)
    viewer.page.wait_for_selector("text=All steps")
    for line in viewer.settle().traces("Reward"):
        assert line["x"][0] in (9, 10) and line["x"][-1] in (20, 21)
    assert viewer.click("text=All steps").click("text=All metrics").traces("step_seconds")[0]["y"] == [2]


def test_a_sweep_shows_its_candidates_as_they_begin(view):
    tried = [{"tried": {"lora.r": rank}} for rank in (4, 16)]
    with live_run("s", kind="sweep", provenance={"hashes": {}, "candidates": tried}) as home:

        def candidate(number, reward):
            place = {"hashes": {}, "sweep": {"owner": get_run(home, "s").owner, "number": number}}
            store_run(f"s-{number}", kind="train", metrics={"val/reward": [0.0, reward]}, provenance=place)

        candidate(1, 0.25)
        update_run(home, "s-1", status="paused")
        viewer = view().open("runs/s")
        assert viewer.rows(".candidates") == {
            "s-1": ["0.250 at step 2", "paused", "4"],
            "number 2": ["", "waiting", "16"],
        }
        candidate(2, 0.75)
        behind = {"delta": -0.5, "ci_low": -1, "ci_high": 0.1, "verdict": "unclear"}
        standings = [{"run": "s-2", "difference": None}, {"run": "s-1", "difference": behind}]
        update_run(home, "s", status="done", result={"best": "s-2", "runs": standings})
    viewer.page.wait_for_selector("text=within noise")
    for shown in (viewer.settle(), view("s").open("runs/s")):
        assert [*shown.rows(".candidates")] == ["s-2", "s-1"] and shown.texts(".candidates .better") == ["best"]
        assert {line["run"]: line["y"][-1] for line in shown.traces("Reward")} == {"s-1": 0.25, "s-2": 0.75}
    assert "grpoctl resume s-1" in viewer.click(".candidates >> text=s-1").texts(".run-heading .caveat")[0]
    assert viewer.open("").texts(".child a") == ["s-1", "s-2"]


def test_a_run_whose_folder_has_gone_is_missing_and_keeps_its_episodes(view, home):
    store_run("a", [episode(0, 1.0, "Still here.")])
    shutil.rmtree(home / "runs" / "a")
    viewer = view().open("runs/a/episodes")
    assert viewer.texts(".run-heading .badge") == ["missing"] and "grpoctl rm a" in viewer.texts(".caveat")[0]
    assert viewer.texts(".assistant pre") == ["Still here."]


def test_every_episode_is_reached_and_whole(view):
    episodes = [episode(task, 0.0) for task in range(51)] + [episode(50, 1.0, sample=n) for n in range(1, 40)]
    episodes[50] = episode(50, 0.0, long := "x" * 50_000)
    store_run("a", episodes)
    viewer = view().open("runs/a/episodes")
    viewer.page.keyboard.press("j")
    assert viewer.settle().texts(".heading h3") == ["task1"]
    assert viewer.click("text=Next").texts(".item .task") == ["task50"]
    assert viewer.click("text=All 40 members").click("text=/^sample 0$/").texts(".assistant pre") == [long]
    assert "Did you mean 'a'" in viewer.open("runs/aa").texts(".problem")[0]


@pytest.mark.parametrize("path", ["", "api/runs", "plotly.js"])
def test_a_foreign_host_or_origin_is_refused(client, url, path):
    own = [{}, {"origin": url.rstrip("/")}, {"host": "localhost:9000"}]
    foreign = [{"host": "example.com"}, {"host": "localhost.example.com"}, {"origin": "null"}]
    foreign += [{"origin": "https://example.com"}, {"origin": "http://localhost:1"}]
    statuses = [client.get(path, headers=headers).status_code for headers in own + foreign]
    assert statuses == [200] * len(own) + [403] * len(foreign) and client.post(path).status_code == 405


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("groups?runs=a&step=x", "step: Input should be a valid integer"),
        (f"groups?runs=a&page={10**30}", "page: Input should be less than"),
        ("groups?runs=a&order=sideways", "order: Input should be 'played'"),
        ("count?runs=a&stpe=1", "stpe: Extra inputs are not permitted"),
        ("group?runs=a&at=[1]", "at: "),
        ("result?runs=a", "Did you mean 'results'"),
    ],
)
def test_a_bad_question_is_named(client, question, message):
    store_run("a")
    answer = client.get(f"api/{question}")
    assert answer.status_code == 400 and message in answer.text


@pytest.mark.parametrize("question", ["groups", "count"])
@pytest.mark.parametrize(
    "wanted",
    [{"task": "task1"}, {"task": "task1", "step": 1}, {"task": "task1", "low": 0}, {"step": 1}, {"outcome": "error"}],
)
def test_a_filter_by_step_task_or_error_costs_no_more_in_a_longer_run(home, question, wanted):
    work = []
    for name, steps in {"short": 3, "long": 300}.items():
        store_run(name, [episode(step, 1.0, step=step) for step in range(steps)])
        with open_home() as opened:
            opened.db.set_progress_handler(lambda name=name: work.append(name), 10)
            ANSWERS[question](Question(opened, Asked(runs=name, **wanted), None))
    assert work.count("long") <= 1.5 * work.count("short")


def test_only_images_are_served_from_the_home(client, home):
    store_run("a")
    (home / "images").mkdir()
    (home / "images" / "notes.txt").touch()
    assert {client.get(f"images/{name}").status_code for name in ("notes.txt", f"{64 * 'a'}.png")} == {404}


def test_a_port_in_use_is_refused(cli, url):
    assert "Choose a free port" in cli("ui", "--port", httpx.URL(url).port, status=2).stderr


def test_the_command_serves_until_it_is_stopped_and_needs_no_torch(home):
    store_run("a", [episode(0, 1.0)])
    script = "import sys, grpoctl.cli; sys.modules['torch'] = None; grpoctl.cli.main()"
    with subprocess.Popen([sys.executable, "-c", script, "ui", "--port", "0", "--json"], stdout=subprocess.PIPE) as ui:
        try:
            url = json.loads(ui.stdout.readline())["url"]
            answer = httpx.get(f"{url}/api/results?runs=a", trust_env=False).json()
        finally:
            ui.send_signal(signal.SIGTERM)
    assert url.startswith("http://127.0.0.1:") and answer["results"][0]["mean_reward"] == 1 and ui.returncode == 0
