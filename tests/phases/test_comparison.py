import shutil
from pathlib import Path

import pytest
from stored_runs import episode, store_run

import grpoctl
from grpoctl import Message
from grpoctl.core.layers import build
from grpoctl.session.origins.provenance import reward_input_hashes
from grpoctl.session.origins.seen import prompt_key

POLICY = """
    def reply(messages):
        return "yes" if int(messages[0]["content"]) in {right} else "no"
"""


@pytest.fixture
def scripted(cli, write):
    write("tasks.jsonl", "".join(f'{{"prompt": "{n}", "answer": "yes"}}\n' for n in range(30)))

    def run(name, right, *more):
        policy = write(f"{name}.py", POLICY.format(right=right)) + ":reply"
        cli("eval", "--data", "tasks.jsonl", "--reward", "exact_match", "--policy", policy, "--name", name, *more)

    return run


def test_15_gained_and_3_lost_is_better_and_2_gained_is_unclear(cli, scripted):
    scripted("a", range(3))
    scripted("b", range(3, 18))
    scripted("c", range(5))
    better, unclear = cli.json("compare", "a", "b"), cli.json("compare", "a", "c")
    assert (better["tasks"], better["delta"], better["verdict"]) == (30, pytest.approx(0.4), "better")
    assert better["p_value"] == pytest.approx(0.0075, abs=5e-5) and 0 < better["ci_low"] < 0.4 < better["ci_high"]
    assert (unclear["p_value"], unclear["verdict"]) == (0.5, "unclear")
    assert cli.json("compare", "b", "a", "--metric", "success")["verdict"] == "worse"
    both = cli.json("compare", "a", "b", "c")["comparisons"]
    assert [result["p_value"] for result in both] == [2 * better["p_value"], 0.5]


def test_other_rewards_are_refused_unless_forced(cli, scripted):
    scripted("a", range(3))
    scripted("b", range(9), "--reward", "length")
    assert "rewards is" in cli("compare", "a", "b", status=2).stderr
    assert "rewards is" in cli.json("compare", "a", "b", "--force")["differences"]


def test_no_shared_task_is_refused_even_when_forced(cli, scripted):
    scripted("a", range(3), "--seeds", "0:5")
    scripted("b", range(3), "--seeds", "5:9")
    assert "share no scored task" in cli("compare", "a", "b", "--force", status=2).stderr


def test_other_sampling_is_refused_and_named(cli, letters):
    cli("eval", *letters, "--seeds", "0:3")
    cli("eval", "run1", "--temperature", 0.7)
    assert "temperature is 0.0 against 0.7" in cli("compare", "run1", "run2", status=2).stderr
    assert cli.json("compare", "run1", "run2", "--force")["tasks"] == 3


def test_a_training_run_plays_the_other_runs_tasks_once_with_its_settings(cli, letters):
    cli("collect", *letters, "--num-generations", 3, "--temperature", 0.8)
    cli("train", *letters, "--steps", 2, "--num-generations", 2, "--groups-per-step", 2)
    result = cli.json("compare", "run1", "run2")
    assert (result["tasks"], result["b"]["run"], result["b"]["episodes"], result["differences"]) == (
        60,
        "run3",
        180,
        None,
    )
    trained = cli.json("sql", "SELECT DISTINCT task_id FROM episodes WHERE run = 'run2' AND split = 'train' ORDER BY 1")
    assert result["seen_in_training"] == [row["task_id"] for row in trained]
    assert cli.json("compare", "run2", "run1")["delta"] == -result["delta"]
    assert [(run["kind"], run["parent"]) for run in cli.json("runs")[2:]] == [("eval", "run2")]


def test_two_training_runs_are_compared_on_their_final_tests(cli, two_turns):
    first, second = (cli.json("train", *two_turns, "--steps", 1, "--seed", seed) for seed in (1, 2))
    result = cli.json("compare", "run1", "run2")
    assert result["delta"] == pytest.approx(second["test"]["mean_reward"] - first["test"]["mean_reward"])
    assert len(cli.json("runs")) == 2


def test_only_an_unclear_verdict_gets_a_number_of_tasks_and_more_comparisons_need_more(cli, scripted):
    scripted("a", range(3))
    scripted("b", range(3, 18))
    scripted("c", range(5))
    alone = cli.json("compare", "a", "c")["tasks_needed"]
    clear, corrected = (result["tasks_needed"] for result in cli.json("compare", "a", "b", "c")["comparisons"])
    assert clear is None and 30 < alone < corrected
    assert cli.json("compare", "a", "a")["tasks_needed"] is None
    assert f"about {alone} tasks" in cli("compare", "a", "c").stdout


def test_pass_at_k_is_listed_and_can_be_the_metric(cli, write):
    write("tasks.jsonl", "".join(f'{{"prompt": "{n}", "answer": "yes"}}\n' for n in range(8)))
    write(
        "p.py",
        """
        asked = []
        def once(messages):
            asked.append(messages[0]["content"])
            return "yes" if asked.count(asked[-1]) == 1 else "no"
        """,
    )
    options = ["--data", "tasks.jsonl", "--reward", "exact_match", "--num-generations", 4, "--max-concurrency", 1]
    for policy in ("noop", "p.py:once"):
        cli("collect", *options, "--policy", policy)
    rows = cli.json("compare", "run1", "run2")["pass_at_k"]
    assert [tuple(row.values()) for row in rows] == [(1, 8, 0, 0.25), (2, 8, 0, 0.5), (4, 8, 0, 1)]
    result = cli.json("compare", "run1", "run2", "--metric", "pass@2")
    assert (result["delta"], result["verdict"]) == (0.5, "better")
    assert "pass@4" in cli("compare", "run1", "run2").stdout
    assert "--num-generations 5" in cli("compare", "run1", "run2", "--metric", "pass@5", status=2).stderr


def test_a_reward_is_told_by_its_code_and_not_by_its_name_or_its_place(cli, scripted, write):
    write("own.py", "def exact_match(completion):\n    return 1.0\n")
    write("other.py", "def exact_match(completion):\n    return 0.5\n")
    Path("elsewhere").mkdir()
    shutil.copy("own.py", "elsewhere/copy.py")
    scripted("installed", range(3), "--seeds", "0:2")
    for name, file in {"own": "own.py", "other": "other.py", "copy": "elsewhere/copy.py"}.items():
        cli("rescore", "installed", "--reward", f"{file}:exact_match", "--name", name)
    assert "is exact_match against own.py:exact_match" in cli("compare", "installed", "own", status=2).stderr
    assert "own.py:exact_match (" in cli("compare", "own", "installed", status=2).stderr
    assert "against other.py:exact_match" in cli("compare", "own", "other", status=2).stderr
    assert cli.json("compare", "own", "copy")["differences"] is None
    grpoctl.rescore("installed", reward={"exact_match": lambda completion: 1.0}, name="object")
    assert "against <python reward>:exact_match" in cli("compare", "installed", "object", status=2).stderr


def test_an_environment_of_ones_own_is_not_the_installed_one_of_its_name(cli, write):
    write("own.py", "from grpoctl.inputs.code.plugins import find_env\nclass extract(find_env('extract')): pass\n")
    for env in ("extract", "own.py:extract"):
        cli("eval", "--env", env, "--policy", "expert", "--seeds", "0:2")
    assert "is extract against own.py:extract" in cli("compare", "run1", "run2", status=2).stderr


def test_from_run_tells_an_installed_reward_from_ones_own_of_its_name(cli, letters, write):
    options = [*letters[:4], "--max-new-tokens", 2, "--num-generations", 2]
    cli("collect", *options, "--reward", "length", "--seeds", "0:2")
    own = write("own.py", "def length(completion):\n    return 1.0\n") + ":length"
    assert "is length against own.py:length" in cli("train", "--from-run", "run1", "--reward", own, status=2).stderr


def test_a_policy_that_is_compared_with_itself_is_named_as_such(cli, scripted):
    scripted("a", range(3))
    scripted("copy", range(3))
    scripted("b", range(4))
    assert [cli.json("compare", "a", other)["same_policy"] for other in ("a", "copy", "b")] == [True, True, False]
    assert "the same policy" in cli("compare", "a", "copy").stdout
    assert "the same policy" in str(cli.json("report", "a", "copy", "--summary-out", "summary.json"))


def test_a_reward_model_that_was_trained_again_in_its_folder_is_another_reward(home):
    settings = {"reward.functions": [f"model:{Path.cwd()}"]}
    for weights in ("first", "second"):
        Path("model.safetensors").write_text(weights)
        provenance = {"hashes": reward_input_hashes(build(settings))}
        store_run(weights, [episode(0, 1.0)], settings=settings, provenance=provenance)
    with pytest.raises(grpoctl.UsageError, match="the weights of the reward"):
        grpoctl.compare("first", "second")


def test_step_0_is_the_policy_that_a_run_started_from(cli, two_turns):
    small = ["--steps", 1, "--groups-per-step", 2, "--num-generations", 3, "--learning-rate", 0.05]
    first = cli.json("train", *two_turns, *small, "--name", "first")
    second = cli.json("train", "--adapter", "first", "--name", "second")
    cli("rescore", "second", "--name", "again")
    stored = cli.json("compare", "first@0", "first")
    assert (stored["delta"], stored["same_policy"]) == (first["difference"]["delta"], False)
    for pair in (["first@1", "first"], ["second@0", "first"], ["again@0", "first@best"], ["again", "second"]):
        assert cli.json("compare", *pair)["same_policy"], pair
    assert len(cli.json("runs")) == 3

    def played(run, where="1"):
        return cli.json("sql", f"SELECT messages FROM episodes WHERE run = '{run}' AND {where} ORDER BY task_id")

    cli("eval", "first@0", "--name", "base")
    assert (
        played("base") == played("first", "step = 0 AND split = 'test'") != played("first", "step AND split = 'test'")
    )
    assert cli.json("compare", "base@0", "first@0")["same_policy"]
    assert cli.json("eval", "again@0")["mean_reward"] == second["start"]["mean_reward"]
    task = cli.json("sql", "SELECT task_id FROM episodes WHERE run = 'first' AND split = 'train'")[0]["task_id"]
    seen = [cli.json("eval", ref, "--split", "train", "--task-ids", task) for ref in ("first@0", "second@0")]
    assert [result["seen_in_training"] for result in seen] == [0, 1]

    twin = cli.json("train", "--adapter", "first@0", "--name", "twin")
    assert twin["test"] == first["test"] and cli.json("show", "twin")["lineage"] == ["twin"]
    exported = cli.json("export", "second@0", "--out", "out")
    assert (exported["run"], exported["checkpoint"]) == ("first", 1)
    assert "is the base model" in cli("export", "first@0", "--out", "none", status=2).stderr


@pytest.mark.parametrize(
    "keys", [["task0", "task1"], [prompt_key([Message("user", f"SAY {n}")], None) for n in (0, 1)]]
)
def test_a_report_warns_of_tasks_seen_in_training_as_compare_does(home, keys):
    store_run("warm", kind="sft", provenance={"hashes": {}, "trained_on": keys})
    episodes = [episode(task, 1.0, prompt=f"Say {task}", split="test") for task in range(5)]
    store_run("base", episodes, "eval")
    store_run("tuned", episodes, "eval", parent="warm")
    assert grpoctl.compare("base", "tuned")["seen_in_training"] == ["task0", "task1"]
    (reported,) = grpoctl.report("base", "tuned", summary_out="summary.json")["comparisons"]
    assert "2 of the 5 tasks were seen in training." in reported["caveats"]


def test_errors_are_counted_beside_the_verdict_even_where_their_task_has_a_score(cli):
    failed = {"outcome": "error", "error": "Boom"}
    store_run("a", [episode(task, 0.0) for task in range(8)], "eval")
    played = [episode(task, 1.0) for task in range(7)]
    store_run("b", [*played, episode(7, None, **failed), episode(0, None, sample=1, **failed)], "eval")
    errors = "Episodes that ended in an error are left out of the change: 0 before, and 2 after."
    said = cli("compare", "a", "b").stdout
    assert f"{errors}\nVerdict: better" in said and "1 tasks are left out" in said
    assert errors in grpoctl.report("a", "b", summary_out="summary.json")["comparisons"][0]["caveats"]
