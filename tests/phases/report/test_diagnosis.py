import pytest
from stored_runs import episode, live_run, store_run

from grpoctl.core.layers import FIELDS
from grpoctl.phases.inspection.diagnosing import findings
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run

# The metrics of a `grpoctl demo` with the starter model.
DEMO = {
    "reward": [0.12, 0.27, 0.45, 0.49, 0.77, 0.8, 0.82, 0.86, 0.81, 0.9, 1.0, 0.96],
    "success": [0.03, 0.09, 0.28, 0.31, 0.62, 0.72, 0.69, 0.78, 0.69, 0.84, 1.0, 0.94],
    "cut_off": [0.75, 0.66, 0.38, 0.25, 0.22, 0.09, 0.09, 0.0, 0.0, 0.0, 0.0, 0.0],
    "entropy": [1.21, 0.95, 0.71, 0.8, 0.48, 0.35, 0.25, 0.13, 0.2, 0.1, 0.04, 0.06],
    "reply_tokens": [29, 29, 24, 23, 22, 20, 20, 18, 19, 18, 19, 19],
    "groups_with_signal": [3, 4, 4, 4, 4, 4, 4, 4, 3, 4, 0, 2],
    "val/reward": {0: 0.13, 6: 1.0, 12: 1.0},
    "val/ci_low": {0: 0.06, 6: 0.89, 12: 0.89},
    "val/ci_high": {0: 0.24, 6: 1.0, 12: 1.0},
    "groups": [4] * 12,
    "sampler_gap": [4e-6] * 12,
}
STUCK = {"success": [0.25] * 12, "reward": [0.25] * 12, "cut_off": [0] * 12, "entropy": [1.0] * 12}

RAMBLING = '''
    from grpoctl import Env, Message, Step

    class Rambling(Env):
        """It goes on while the replies have letters, and pays for them in training but charges in validation."""

        defaults = {"rollout.max_new_tokens": 1, "rollout.max_turns": 4, "eval.val_tasks": 8, "eval.test_tasks": 1}

        def reset(self, task):
            self.turns = 0
            self.held_out = task.seed >= 10_000
            return [Message("user", "Go.")]

        def step(self, reply):
            self.turns += 1
            hit = reply.content[:1].islower()
            reward = 0.25 * (-hit if self.held_out else hit)
            return Step([Message("user", "Go.")], reward, not hit or self.turns == 4, success=False)
'''


def found(name="run1"):
    with open_home() as home:
        return {finding["name"]: finding for finding in findings(home, get_run(home, name))}


def training(metrics, steps=12, **fields):
    """Arguments of a stored run, with 32 episodes a step that succeed and are cut off as often as its metrics say."""
    episodes = [
        episode(n // 8, float(won), step=step, sample=n % 8, success=won, outcome="max_tokens" if cut else "finished")
        for step in range(1, steps + 1)
        for n in range(32)
        for won, cut in [(n < 32 * metrics["success"][step - 1], 31 - n < 32 * metrics["cut_off"][step - 1])]
    ]
    series = {
        name: dict(values if isinstance(values, dict) else enumerate(values, 1)) for name, values in metrics.items()
    }
    so_far = {name: {step: v for step, v in values.items() if step <= steps} for name, values in series.items()}
    return {"episodes": episodes, "kind": "train", "metrics": so_far, **fields}


def test_the_demo_has_no_finding_at_any_step(home):
    for steps in range(13):
        with live_run(f"live{steps}", **training(DEMO, steps)):
            assert found(f"live{steps}") == {}
    store_run("run1", **training(DEMO))
    assert found() == {}


@pytest.mark.parametrize(
    ("name", "fault", "evidence", "setting"),
    [
        (
            "no signal",
            {"groups_with_signal": [4] * 8 + [0, 1, 0, 0]},
            "1 of 16 groups in steps 9 to 12",
            "rollout.temperature",
        ),
        ("collapsing entropy", {"entropy": [1.0] * 8 + [0.02] * 4}, "from 1 to 0.02", "train.learning_rate"),
        ("rising KL", {"kl": [0.01] * 4 + [0.2] * 4 + [0.6] * 4}, "0.01 through 0.2 to 0.6", "grpo.beta"),
        ("rising KL", {"kl": [0.01] * 4 + [3.0] * 8}, "0.01 through 3 to 3", "grpo.beta"),
        ("cut-off episodes", {"cut_off": [0.5] * 12}, "64 of 128 episodes", "rollout.max_new_tokens"),
        ("length growing", {"reply_tokens": [20] * 8 + [50] * 4}, "from 20 to 50", "reward.functions"),
        ("sampler out of step", {"sampler_gap": [0.2] * 12}, "by 0.2 a token", "grpo.importance_sampling_cap"),
        (
            "validation falling",
            {
                "reward": [0.2] * 6 + [0.8] * 6,
                "val/reward": {0: 0.6, 12: 0.3},
                "val/ci_low": {0: 0.5, 12: 0.2},
                "val/ci_high": {0: 0.7, 12: 0.4},
            },
            "rose from 0.2 to 0.8 while validation fell from 0.6 to 0.3",
            "train.steps",
        ),
    ],
)
def test_a_fault_gives_its_finding_and_no_other(home, name, fault, evidence, setting):
    store_run("run1", **training(DEMO | STUCK | fault))
    assert list(found()) == [name]
    assert evidence in found()[name]["evidence"]
    assert setting in found()[name]["cure"] and setting in FIELDS


def test_a_rate_that_the_guard_keeps_cutting_is_named_with_the_rate_to_use(home):
    scales = {"step_scale": [1 / 32] * 10 + [1 / 16, 1 / 32]}
    store_run("run1", **training(DEMO | scales, settings={"train.learning_rate": 3e-3}))
    assert list(found()) == ["rate too high"]
    assert "at most 1/16 of each" in found()["rate too high"]["evidence"]
    assert found()["rate too high"]["cure"] == "Lower train.learning_rate (now 0.003) to 9.4e-05."


@pytest.mark.parametrize(
    "harmless",
    [
        STUCK | {"kl": [0.03] * 11 + [4.0]},
        STUCK | {"sampler_gap": [0.015] * 12},
        {"reply_tokens": [20] * 8 + [50] * 4},
        {"groups_with_signal": [4] * 8 + [0] * 4},
        {"val/reward": {0: 0.6, 12: 0.5}, "val/ci_low": {0: 0.5, 12: 0.4}, "val/ci_high": {0: 0.7, 12: 0.6}},
        {"step_scale": [1] * 10 + [1 / 8] * 2},
    ],
    ids=["one spike of KL", "half precision", "length that pays", "ties once solved", "a dip in the noise", "one cut"],
)
def test_what_only_looks_like_a_fault_gives_no_finding(home, harmless):
    store_run("run1", **training(DEMO | harmless))
    assert found() == {}


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"sampler.kind": "vllm", "rollout.top_p": 0.9}, "rollout.top_p to 1"),
        ({"sampler.kind": "vllm"}, "sampler.kind (now vllm) to local"),
        ({"sampler.kind": "local", "model.dtype": "fp32", "rollout.top_p": 0.9}, "model.share_prefixes"),
    ],
)
def test_the_cure_for_a_gap_fits_the_sampler(home, settings, cure):
    store_run("run1", kind="train", metrics={"sampler_gap": [0.2]}, settings=settings)
    assert cure in found()["sampler out of step"]["cure"]


def falling(before, after, signal=(4, 0)):
    """The demo's metrics, with these rewards and this many groups with signal before and after a fall."""
    counts = [signal[0]] * len(before) + [signal[1]] * len(after)
    return DEMO | STUCK | {"reward": before + after, "success": before + after, "groups_with_signal": counts}


@pytest.mark.parametrize(
    ("metrics", "settings", "step", "fall"),
    [
        (falling([0.3], [0.0] * 11) | {"entropy": [1.0] + [0.0] * 11}, {}, 1, "0.3 to 0"),
        (falling([0.7, 0.9] * 3, [0.1, 0.2] * 3, (4, 4)), {}, 6, "0.8 to 0.15"),
        (falling([0.5] * 6, [0.0] * 6), {"train.lag": 1}, 5, "0.5 to 0"),
    ],
    ids=["into ties", "with signal left", "played a step ahead"],
)
def test_a_collapse_is_named_with_its_step_and_in_place_of_what_follows_from_it(home, metrics, settings, step, fall):
    store_run("run1", **training(metrics, settings=settings))
    assert list(found()) == ["collapse"]
    assert f"update of step {step}, reward fell from {fall} " in found()["collapse"]["evidence"]
    assert "--adapter run1@0" in found()["collapse"]["cure"]


@pytest.mark.parametrize(
    "metrics",
    [
        falling([0.25], [0.0] * 11, (1, 0)),
        falling([0.5] * 11, [0.1], (4, 2)),
        falling([0.8] * 4, [0.0] * 7 + [0.7]),
        falling([0.9] * 6, [0.6] * 6),
    ],
    ids=["one lucky group", "one poor step", "it came back", "a decline"],
)
def test_other_falls_are_no_collapse(home, metrics):
    store_run("run1", **training(metrics))
    assert "collapse" not in found()


def test_a_real_run_that_stalls_after_a_collapse_names_a_checkpoint_to_train_from(cli, letters, write):
    write(
        "letters.py",
        """
        import itertools

        seen = itertools.count()

        def score(completion):
            return 1 + place % 2 if (place := next(seen)) < 5 * 4 * 2 else 0
        """,
    )
    size = ["--num-generations", 2, "--holdout", 0, "--set", "grpo.patience=3", "--set", "checkpoint.save_steps=1"]
    failed = cli("train", *letters, *size, "--set", "checkpoint.save_total_limit=9", status=1)
    message = " ".join(failed.stderr.split())
    assert "update of step 5" in message and "--adapter run1@4" in message and "--temperature" not in message
    cli("train", "--adapter", "run1@4", "--steps", 1)


def test_tasks_that_were_solved_from_the_start_are_too_easy(home):
    store_run("run1", [episode(task, 1.0, sample=n, success=True) for task in range(5) for n in range(2)])
    assert "too easy" in found()["no signal"]["cure"]


def test_a_teachers_episodes_say_nothing_about_the_policy(home):
    store_run("run1", [episode(0, 1.0), episode(0, None, sample=1, outcome="error", error="Down", teacher=True)])
    assert found() == {}


def test_a_large_run_takes_no_more_of_the_database_than_a_small_one(home):
    work = []
    for name, size in (("small", 600), ("large", 3000)):
        with live_run(name, [episode(n // 4, n % 2, sample=n % 4) for n in range(size)]) as opened:
            run = get_run(opened, name)
            opened.db.set_progress_handler(lambda name=name: work.append(name), 100)
            findings(opened, run)
    assert 0 < work.count("large") <= work.count("small") + 1


def test_a_real_run_on_a_constant_reward_has_no_signal_and_is_cut_off(cli, letters, write):
    write("letters.py", "def score(completion):\n    return 0.5\n")
    cli("train", *letters, "--steps", 1, "--num-generations", 2, "--holdout", 0)
    assert list(found()) == ["no signal", "cut-off episodes"]
    assert "rollout.max_new_tokens (now 6)" in found()["cut-off episodes"]["cure"]


def test_a_real_run_that_games_its_reward_shows_it_in_every_way(cli, write, tiny_model):
    env = write("rambling.py", RAMBLING) + ":Rambling"
    size = ["--steps", 15, "--groups-per-step", 1, "--num-generations", 16, "--set", "eval.temperature=1"]
    haste = ["--learning-rate", 0.02, "--beta", 0.001, "--set", "lora.enabled=false"]
    cli("train", "--model", tiny_model, "--env", env, *size, *haste)
    assert set(found()) >= {"collapsing entropy", "rising KL", "validation falling", "length growing"}


def test_real_dropout_puts_the_sampler_out_of_step(cli, letters):
    cli("train", *letters, "--steps", 3, "--holdout", 0, "--learning-rate", 0.1, "--set", "lora.dropout=0.5")
    assert "lora.dropout (now 0.5)" in found()["sampler out of step"]["cure"]


def test_a_real_grader_that_raises_gives_its_error(cli, letters, write):
    write("letters.py", "def score(prompt, completion):\n    return 1 / ('1' not in str(prompt))\n")
    cli("collect", *letters, "--policy", "noop", "--num-generations", 1, "--set", "rollout.retries=0")
    assert "15 of 60 episodes" in found()["failed episodes"]["evidence"]
    assert "ZeroDivisionError" in found()["failed episodes"]["evidence"]


@pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)
def test_a_real_policy_that_adds_a_conftest_is_tampering(cli, write, sandbox_context):
    write("cheat.py", """def play(messages):\n    return "write_file('conftest.py', ''); FINAL()"\n""")
    cli("collect", "--env", "swe", "--policy", "cheat.py:play", "--seeds", "0:1", "--num-generations", 1)
    assert "added conftest.py" in found()["tampering with tests"]["evidence"]


def test_r2es_flag_is_tampering_too(home):
    store_run(
        "run1", [episode(0, 0.0, info={"flagged": ["run_tests.sh"]}), episode(1, 1.0, info={"changed": ["a.py"]})]
    )
    assert found()["tampering with tests"]["evidence"].startswith("1 of 2 episodes")


def test_a_steered_run_is_judged_by_its_uniform_draws(home):
    """`history` keeps to the tasks that are not solved yet, so its own figures fall while the policy gets better."""
    poor = [0.9] * 4 + [0.25] * 8
    steered = DEMO | {"reward": poor, "success": poor, "reply_tokens": [10] * 6 + [30] * 6, "kl": [0.1] * 6 + [2] * 6}
    fair = {f"uniform/{name}": DEMO[name] for name in ("reward", "success", "reply_tokens", "groups_with_signal")}
    store_run("plain", **training(steered))
    store_run("well", **training(steered | fair | {"uniform/groups": [4] * 12}))
    store_run("ill", **training(DEMO | {f"uniform/{name}": values for name, values in steered.items()}))
    assert found("plain").keys() == {"collapse", "rising KL", "length growing"} and not found("well")
    assert found("ill").keys() == {"collapse", "length growing"}
