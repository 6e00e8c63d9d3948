import shutil
from pathlib import Path

import pytest

import grpoctl

REWARDS = """
    import os

    def length(completion):
        return len(completion) / 100

    def spaces(completion):
        with open("graded", "a") as log:
            log.write(".")
        return completion.count(" ") + len(completion) % 3

    def fragile(completion, prompt):
        if os.path.exists("broken") and open("broken").read() in str(prompt):
            raise ValueError("no grade today")
        return 1.0
"""
POLICY = "def reply(messages):\n    return 'ab c' * int(messages[0]['content'].split()[1][-1])\n"
SMALL = ["--num-generations", 3, "--groups-per-step", 2, "--learning-rate", 0.01]


def episodes(cli, run):
    columns = "step, split, task_id, sample, reward, outcome, messages, parts, success, teacher"
    return cli.json("sql", f"SELECT {columns} FROM episodes WHERE run = '{run}' ORDER BY 1, 2, 3, 4")


@pytest.fixture
def collect(cli, write, two_turns):
    write("r.py", REWARDS)
    options = [*two_turns[2:], "--policy", write("p.py", POLICY) + ":reply", "--seeds", "0:6", "--num-generations", 2]
    return lambda *more: cli.json("collect", *options, *more)


def test_it_equals_a_collect_with_that_reward_and_plays_nothing(cli, collect):
    collect("--reward", "r.py:length@2")
    direct, before = collect("--reward", "r.py:spaces"), episodes(cli, "run1")
    Path("resets").write_text("")
    result = cli.json("rescore", "run1", "--reward", "r.py:spaces")
    assert result == direct | {"run": "run3", "source": "run1"}
    assert episodes(cli, "run3") == episodes(cli, "run2") != before == episodes(cli, "run1")
    assert Path("resets").read_text() == ""
    assert [(run["kind"], run["parent"]) for run in cli.json("runs")[2:]] == [("rescore", "run1")]
    assert cli.json("compare", "run2", "run3")["delta"] == 0
    assert "rewards is" in cli("compare", "run1", "run3", status=2).stderr
    cli("rescore", "run3", "--reward", "r.py:length@2")
    assert episodes(cli, "run4") == before


def test_an_edited_reward_grades_again_and_an_edited_environment_does_not_count(cli, collect):
    first = collect("--reward", "r.py:fragile")
    Path("r.py").write_text(Path("r.py").read_text().replace("return 1.0", "return 3.0"))
    Path("my_env.py").write_text(Path("my_env.py").read_text().replace("/ 8", "/ 4"))
    assert cli.json("rescore", "run1")["mean_reward"] == pytest.approx(first["mean_reward"] + 2)
    collect("--reward", "r.py:fragile")
    assert "the environment's code is" in cli("compare", "run2", "run3", status=2).stderr


def test_a_stopped_rescore_grades_only_the_rest(cli, collect):
    collect()
    whole = cli.json("rescore", "run1", "--reward", "r.py:spaces")

    def stop(event):
        if event.done >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        grpoctl.rescore("run1", {"reward.functions": ["r.py:spaces"]}, on_progress=stop)
    Path("graded").write_text("")
    assert cli.json("resume", "run3") == whole | {"run": "run3"}
    assert episodes(cli, "run3") == episodes(cli, "run2")
    assert len(Path("graded").read_text()) == 8


def test_a_graders_errors_are_no_scores_and_are_mended_by_a_resume(cli, collect):
    Path("broken").write_text("Task 2")
    assert collect("--reward", "r.py:fragile")["errors"] == 2
    assert cli.json("rescore", "run1", "--reward", "r.py:length")["errors"] == 0
    assert cli.json("rescore", "run1")["errors"] == 2
    Path("broken").write_text("Task")
    assert "no grade today" in cli("rescore", "run1", status=1).stderr
    Path("broken").unlink()
    assert [cli.json("resume", run)["scored"] for run in ("run3", "run4")] == [12, 12]


def test_what_failed_in_play_stays_an_error(cli, collect, write):
    write("p.py", POLICY.replace("    return", "    assert 'Task 1' != messages[0]['content']\n    return"))
    collect()
    assert [cli.json(*command)["errors"] for command in (["rescore", "run1"], ["resume", "run2"])] == [2, 2]
    assert cli.json("show", "run2")["stored_episodes"] == 12


def test_bad_requests_leave_no_run(cli, collect):
    collect()
    assert "cannot change rollout.top_k" in cli("rescore", "run1", "--set", "rollout.top_k=2", status=2).stderr
    assert "needs 'answer'" in cli("rescore", "run1", "--reward", "exact_match", status=2).stderr
    assert "Unknown run" in cli("rescore", "run7", status=2).stderr
    assert len(cli.json("runs")) == 1


def test_a_training_run_keeps_its_steps_its_final_test_and_its_teacher_apart(cli, write, two_turns, tmp_path):
    model = shutil.copytree(two_turns[1], tmp_path / "model")
    teacher = write("t.py", "def reply(messages):\n    return 'z' * 500\n") + ":reply"
    trained = cli.json("train", "--model", model, *two_turns[2:], "--steps", 2, *SMALL, "--teacher", teacher)
    shutil.move(model, tmp_path / "away")
    result = cli.json("rescore", "run1", "--reward", write("r.py", REWARDS) + ":fragile")
    assert (result["episodes"], result["checkpoint"]) == (8, trained["checkpoint"])
    for test in ("start", "test"):
        assert result[test]["mean_reward"] == pytest.approx(trained[test]["mean_reward"] + 1)
    old, new = (cli.json("show", run)["metrics"] for run in ("run1", "run2"))
    for name in ("reward", "val/reward"):
        assert dict(new[name]) == pytest.approx({step: value + 1 for step, value in old[name]})
    assert "reward by step" in cli("show", "run2").stdout
    assert cli.json("compare", "run2")["delta"] == pytest.approx(trained["difference"]["delta"])
    forced = cli.json("compare", "run1", "run2", "--force")
    assert (forced["tasks"], forced["b"]["episodes"], forced["delta"]) == (3, 3, pytest.approx(1))
    shutil.move(tmp_path / "away", model)
    said = cli("sft", "--from-run", "run2", "--steps", 1).stderr
    assert "of the 12 in run2" in said  # Its training episodes, and none that is held out.


def test_groups_that_training_took_from_a_collect_lose_their_old_reward_too(cli, write, two_turns):
    write("r.py", REWARDS)
    cli("collect", *two_turns, "--seeds", "0:2", "--num-generations", 3, "--reward", "r.py:fragile@100")
    cli("rescore", "run1", "--reward", "r.py:fragile@50")
    cli("train", "--from-run", "run2", "--steps", 2, *SMALL)
    cli("rescore", "run3", "--reward", "r.py:fragile")
    old, new = ([row["reward"] for row in episodes(cli, run)] for run in ("run3", "run4"))
    assert new == pytest.approx([reward - 49 for reward in old])


TYPO = "def score(completion, prompt):\n    return {}\n"


@pytest.mark.parametrize("typo", ["len(completoin)", "None"])
def test_a_run_without_a_score_is_rescored_or_resumed_with_the_mended_reward(cli, write, typo):
    options = ["--data", write("t.txt", "Task 1\nTask 2\n"), "--policy", write("p.py", POLICY) + ":reply"]
    cli("collect", *options, "--reward", write("r.py", TYPO.format(typo)) + ":score", status=1)
    write("r.py", TYPO.format("len(completion)"))
    rescored, resumed = cli.json("rescore", "run1"), cli.json("resume", "run1")
    assert (rescored["mean_reward"], rescored["scored"]) == (resumed["mean_reward"], resumed["scored"]) == (6, 16)
    cli("collect", *options, "--reward", "r.py:score")
    assert cli.json("compare", "run1", "run3")["differences"] is None


def test_training_that_a_typo_stopped_goes_on_as_if_there_had_been_none(cli, write, two_turns):
    options = [*two_turns, "--steps", 1, *SMALL, "--reward", "r.py:score"]
    write("r.py", TYPO.format("len(completoin)"))
    assert "grpoctl resume run1" in cli("train", *options, status=1).stderr
    write("r.py", TYPO.format("len(completion)"))
    cli("resume", "run1")
    cli("train", *options)
    assert episodes(cli, "run1") == episodes(cli, "run2")


def test_a_run_with_scores_keeps_its_reward_and_points_to_a_rescore_that_works(cli, write, two_turns):
    def stop(event):
        if event.done:
            raise KeyboardInterrupt

    given = {"env": two_turns[3], "policy": write("p.py", POLICY) + ":reply", "seeds": "0:40", "max_concurrency": 1}
    with pytest.raises(KeyboardInterrupt):
        grpoctl.collect(**given, reward=write("r.py", TYPO.format("1")) + ":score", on_progress=stop)
    write("r.py", TYPO.format("2"))
    assert "new code: grpoctl rescore run1" in cli("resume", "run1", status=2).stderr
    assert "no fair sample" in cli("rescore", "run1").stderr
    result = cli.json("rescore", "run2")
    assert (result["parts"]["score"], result["scored"]) == (2, cli.json("show", "run1")["stored_episodes"])
    assert "quickest episodes of run1" in cli("compare", "run3", "run3", status=2).stderr
    assert "run1 did not finish" in str(cli.json("report", "run3", "--summary-out", "summary.json"))


def test_the_advice_for_a_reward_that_was_an_object_works_from_python(write):
    given = {"data": write("t.txt", "Task 1\nTask 2\n"), "policy": write("p.py", POLICY) + ":reply"}
    with pytest.raises(grpoctl.RunError):
        grpoctl.collect(**given, reward={"score": lambda completion: completion.typo})
    assert grpoctl.resume("run1", reward={"score": lambda completion: 1 / (len(completion) - 4)})["errors"] == 8
    mended = {"score": lambda completion: len(completion)}
    with pytest.raises(grpoctl.UsageError, match=r"grpoctl.rescore\('run1', reward=...\)"):
        grpoctl.resume("run1", reward=mended)
    assert grpoctl.rescore("run1", reward=mended)["mean_reward"] == 6
