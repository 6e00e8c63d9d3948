import json
import shutil

import pytest

from grpoctl.registry.home import open_home

QUICK = ["--num-generations", 3, "--groups-per-step", 3, "--holdout", 0]


@pytest.fixture
def graded(letters, write):
    """Only the middle level has signal."""
    rows = [{"prompt": f"Say {n}.", "Difficulty": n % 3 + 1, "scenario": "ab"[n % 2]} for n in range(60)]
    write("letters.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    write(
        "letters.py", "def score(completion, difficulty):\n    return (difficulty == 2) * sum(map(ord, completion))\n"
    )
    return letters


def series(cli, name, run="run1"):
    return [value for _, value in cli.json("show", run)["metrics"][name]]


@pytest.mark.parametrize("kind", ["mixture", "unlock", "adaptive"])
def test_a_curriculum_steers_the_tasks_and_survives_a_resume(cli, home, graded, kind):
    cli("train", *graded, *QUICK, "--curriculum", kind, "--steps", 6, "--set", "checkpoint.save_steps=3")
    query = "SELECT step, task_id, sample, reward FROM episodes ORDER BY 1, 2, 3"
    unbroken, shares = cli.json("sql", query), series(cli, "level/2/share")
    assert shares[-1] > shares[0] + 0.1 or kind == "mixture"
    assert series(cli, "level/3/share")[-1] > 0.7 or kind != "mixture"
    covered = sum(20 * series(cli, f"level/{level}/coverage")[-1] for level in "123")
    assert covered == pytest.approx(len({row["task_id"] for row in unbroken})) == 18
    assert max(series(cli, "distinct_first_actions")) == 3 and max(series(cli, "reward_std")) > 0

    with open_home() as opened, opened.transaction() as db:
        for table in ("episode_records", "metric_records", "file_records"):
            db.execute(f"DELETE FROM {table} WHERE step > 4")
        db.execute("UPDATE run_records SET status = 'interrupted', result = NULL")
    shutil.rmtree(home / "runs/run1/checkpoints/step-6")
    cli("resume", "run1")
    assert (cli.json("sql", query), series(cli, "level/2/share")) == (unbroken, shares)


def test_a_curriculum_needs_difficulties(cli, letters):
    assert "needs a difficulty" in cli("train", *letters, "--curriculum", "unlock", status=2).output


def test_results_are_given_by_scenario_and_by_difficulty(cli, graded, write):
    write("say.py", "def a(messages):\n    return 'a'\n\ndef b(messages):\n    return 'b'\n")
    first, _ = (cli.json("eval", *graded[2:], "--policy", f"say.py:{name}") for name in "ab")
    assert {level: part["mean_reward"] for level, part in first["by_difficulty"].items()} == {"1": 0, "2": 97, "3": 0}
    assert [part["tasks"] for part in first["by_scenario"].values()] == [30, 30]
    compared = cli.json("compare", "run1", "run2")
    verdicts = [(part["delta"], part["verdict"]) for part in compared["by_difficulty"].values()]
    assert verdicts == [(0, "unclear"), (1, "better"), (0, "unclear")]
    assert compared["by_difficulty"]["2"]["p_value"] == pytest.approx(3 * 2 / 2**20)
    assert "p (Holm)" in cli("compare", "run1", "run2").output and "scenario" in cli("show", "run1").output
