import pytest

PASSWORD = """
    from grpoctl import Env, Message, Step

    class Password(Env):
        defaults = {"rollout.max_new_tokens": 4, "eval.val_tasks": 4, "eval.test_tasks": 12, "grpo.patience": 3}

        def reset(self, task):
            return [Message("user", f"{task.seed % 7} Password?")]

        def step(self, reply):
            return Step(reward=float(reply.content == "qz"), done=True, success=reply.content == "qz")

        def expert(self):
            return "qz"
"""


@pytest.fixture
def password(write, tiny_model):
    sizes = ["--num-generations", 4, "--groups-per-step", 2, "--learning-rate", 0.02]
    return ["train", "--model", tiny_model, "--env", write("password.py", PASSWORD) + ":Password", *sizes]


def test_a_task_on_which_every_group_ties_is_learnt_with_a_teacher(cli, password):
    assert "0 of 6 groups have signal" in cli(*password, "--steps", 20, status=1).output
    result = cli.json(*password, "--steps", 20, "--teacher", "expert")
    assert (result["start"]["success_rate"], result["test"]["success_rate"]) == (0, 1)
    assert result["difference"]["verdict"] == "better"


def test_a_teachers_episodes_are_marked_and_kept_out_of_the_policys_figures(cli, password, server):
    server.answer, server.faults = lambda body: "qz", [429]
    cli(*password, "--steps", 2, "--teacher", "openai:big", "--set", "teacher.steps=1", "--beta", 0.1)
    taught = cli.json("sql", "SELECT step, split, sample, reward FROM episodes WHERE teacher")
    assert taught == [{"step": 1, "split": "train", "sample": 3, "reward": 1}] * 2
    first = {row["name"]: row["value"] for row in cli.json("sql", "SELECT * FROM metrics WHERE step = 1")}
    assert [first[name] for name in ("reward", "success", "teacher/reward", "groups_with_signal")] == [0, 0, 1, 2]
    assert (first["scored"], first["reward_std"]) == (6, 0) and first["sampler_gap"] < 1e-4
    assert "teacher\n  qz" in cli("show", "run1", "--step", 1, "--episodes", 4).output


def test_a_teacher_that_fails_is_counted_and_scores_nothing(cli, password, server):
    server.faults = [500] * 2
    once = ["--set", "api.retries=0", "--set", "rollout.retries=0"]
    assert "teacher errors 2" in cli(*password, "--steps", 1, "--teacher", "openai:big", *once).output
    assert cli.json("sql", "SELECT DISTINCT reward FROM episodes WHERE teacher") == [{"reward": None}]
    assert "Did you mean 'expert'" in cli(*password, "--teacher", "exprt", status=2).output


def test_the_teachers_weight_scales_its_loss(cli, password):
    for weight in (1, 2, 3):
        cli(*password, "--steps", 1, "--holdout", 0, "--teacher", "expert", "--set", f"teacher.weight={weight}")
    one, two, three = (
        row["value"] for row in cli.json("sql", "SELECT * FROM metrics WHERE name = 'loss' ORDER BY run")
    )
    assert three - two == pytest.approx(two - one, rel=1e-4) and two - one > 0.1
