import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import grpoctl
from grpoctl import UsageError
from grpoctl.core.episode import Episode
from grpoctl.session.data.picking import parse_seeds, seed_indices

FLAKY = """
    import os
    def score(completions, prompts, **_):
        if os.path.exists("broken") and open("broken").read() in prompts[0]:
            raise ValueError("the judge is down")
        return [1.0 if "0" in prompt else 0.0 for prompt in prompts]
"""


@pytest.fixture
def flaky(write):
    write("four.txt", "Say 0\nSay 1\nSay 2\nSay 3\n")
    write("flaky.py", FLAKY)
    write("policy.py", "def reply(messages):\n    open('plays', 'a').write('.')\n    return 'x'\n")
    return [
        "collect",
        "--data",
        "four.txt",
        "--reward",
        "flaky.py:score",
        "--policy",
        "policy.py:reply",
        "--num-generations",
        1,
    ]


def test_a_grader_that_raises_on_one_of_four_gives_no_reward_and_a_resume_only_grades(cli, flaky):
    Path("broken").write_text("Say 3")
    result = cli.json(*flaky)
    assert (result["errors"], result["mean_reward"], result["success_rate_all"]) == (1, pytest.approx(1 / 3), 0.25)
    (row,) = cli.json("sql", "SELECT reward, error FROM episodes WHERE outcome = 'error'")
    assert row["reward"] is None and "Traceback" in row["error"] and "the judge is down" in row["error"]
    assert "33% " in (shown := cli("show", "run1", "--errors").stdout) and "25% of all" in shown and "is down" in shown
    Path("broken").unlink()
    assert cli.json("resume", "run1")["mean_reward"] == 0.25
    assert Path("plays").read_text() == "...."


@pytest.mark.parametrize("command", [["collect"], ["eval", "--split", "train"]])
def test_errors_in_some_episodes_are_warned_of_once_with_their_cause(cli, flaky, command):
    Path("broken").write_text("Say 3")
    said = cli(*command, *flaky[1:]).stderr
    assert said.count("1 of 4 episodes ended in an error, such as: ValueError: the judge is down\n") == 1
    assert "grpoctl show run1 --errors" in said
    Path("broken").unlink()
    assert "ended in an error" not in cli("resume", "run1").stderr


def test_a_grader_that_always_raises_fails_the_run(cli, flaky):
    Path("broken").write_text("Say")
    assert "the judge is down" in cli(*flaky, status=1).stderr
    assert cli.json("runs")[0]["status"] == "failed"


def test_rewards_that_never_apply_fail_the_run(cli, flaky, write):
    write("flaky.py", "def score(completion):\n    return None\n")
    assert "each returned None" in cli(*flaky, status=1).stderr


def test_a_prompt_too_long_is_skipped_and_named_by_line(cli, letters, write):
    write("letters.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in ["a", "b" * 100, "c"]))
    result = cli("collect", *letters, "--set", "rollout.max_context=64", "--json")
    assert "letters.jsonl:2" in result.stderr
    assert json.loads(result.stdout)["tasks"] == 2


def test_four_writers_and_a_reader_share_a_new_home(cli):
    command = [sys.executable, "-m", "grpoctl", "collect", "--env", "extract", "--policy", "expert", "--seeds", "0:40"]
    writers = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) for _ in range(4)]
    while any(writer.poll() is None for writer in writers):
        assert {run["status"] for run in cli.json("runs")} <= {"running", "done"}
    assert [writer.communicate()[1] for writer in writers if writer.returncode] == []
    counts = cli.json("sql", "SELECT run, count(*) AS n FROM episodes GROUP BY run")
    assert counts == [{"run": f"run{n}", "n": 320} for n in range(1, 5)]


@given(st.integers(1, 300), st.integers(0, 1000), st.integers(1, 200), st.data())
def test_distinct_seeds_give_distinct_tasks(count, start, step, data):
    seeds = range(start, start + step * data.draw(st.integers(1, count)), step)
    indices = seed_indices(seeds, count)
    assert len(set(indices)) == len(seeds) and all(0 <= index < count for index in indices)


def test_the_mapping_from_seeds_to_tasks_never_changes():
    assert seed_indices(parse_seeds("0:800:100"), 100) == [0, 75, 40, 55, 41, 6, 98, 71]


def test_more_seeds_than_tasks_warn():
    with pytest.warns(UserWarning, match="only 3 tasks"):
        assert sorted(seed_indices(parse_seeds("0:1000000000000"), 3)) == [0, 1, 2]


@pytest.mark.parametrize("text", ["5:5", "1:9:0", "a", "1,,2", "-1", "1:2:3:4"])
def test_malformed_seeds_are_refused(text):
    with pytest.raises(UsageError, match="START:STOP"):
        parse_seeds(text)


def test_task_ids_pick_tasks(cli):
    cli("collect", "--policy", "expert", "--seeds", "3,1")
    wanted = cli.json("show", "run1")["episodes"][0]["task_id"]
    cli("collect", "--policy", "noop", "--task-ids", wanted)
    assert cli.json("sql", "SELECT DISTINCT task_id FROM episodes WHERE run = 'run2'") == [{"task_id": wanted}]
    assert "Unknown task" in cli("collect", "--policy", "noop", "--task-ids", "nope", status=2).stderr


def test_collect_keeps_no_episode_that_it_has_added_up(home):
    alive = []

    def count(event):
        if event.done == 800:
            alive.append(sum(type(thing) is Episode for thing in gc.get_objects()) - before)

    gc.collect()
    before = sum(type(thing) is Episode for thing in gc.get_objects())
    settings = {"rollout.policy": "noop", "rollout.seeds": "0:100", "rollout.max_concurrency": 4}
    grpoctl.collect(settings, on_progress=count)
    assert 0 < alive[0] < 200
