"""Success is claimed only where it means something, and `--success` says what it is."""

import json
from pathlib import Path

import pytest

import grpoctl
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run, update_run
from grpoctl.rollout.grading.success import carried_over

REWARDS = """
    def correct(completion, n): return 2.0 * (n < 6)
    def tidy(completion): return 0.5
    def short(completion): return 0.5
    def passes(completion, n): return n < 6
    def parses(completion, n): return n % 2
    def share(completion, n): return min(n / 4, 1)
    def stars(completion, n): return 10 if n == 7 else 1
    def silent(completion, n): return 1.0 if n < 6 else None
    def logs(completion, n, log_metric):
        log_metric("digits_" + str(1), n)
        return 3
"""
GAME = """
    from grpoctl import Env, Message, Step

    class Points(Env):
        def reset(self, task):
            self.n = task.seed
            return [Message("user", f"Go {task.seed}.")]

        def step(self, reply):
            return Step(reward=self.n, done=True, parts={"jackpot": 1} if self.n == 7 else {})

    class Race(Points):
        def step(self, reply):
            return Step(done=True, success=True) if self.n in (2, 3) else Step([Message("user", "On.")])
"""


@pytest.fixture
def rows(write):
    write("r.py", REWARDS)
    write("game.py", GAME)
    write("rows.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "n": n}) + "\n" for n in range(8)))
    return ["--data", "rows.jsonl"]


def rewarded(names):
    return [word for name in names.split() for word in ("--reward", f"r.py:{name}")]


def collect(cli, *options):
    """The result, what was said, and the stored successes in the tasks' order."""
    ran = cli("collect", "--policy", "noop", "--num-generations", 1, "--name", "c", *options, "--json")
    stored = [episode["success"] for episode in grpoctl.show("c", episodes=99)["episodes"]]
    return json.loads(ran.stdout), ran.stderr, stored


@pytest.mark.parametrize(("names", "rate"), [("share", 0.5), ("passes parses", 3 / 8), ("passes stars@-1", 0.75)])
def test_functions_that_top_out_at_one_define_success(cli, rows, names, rate):
    result, said, _ = collect(cli, *rows, *rewarded(names))
    assert (result["success_rate"], "--success" in said) == (rate, False)


@pytest.mark.parametrize("names", ["correct tidy short", "stars", "passes tidy", "silent parses"])
def test_other_rewards_claim_no_success_anywhere_and_say_how_to_define_it(cli, rows, names):
    result, said, stored = collect(cli, *rows, *rewarded(names))
    assert {result["success_rate"], result["success_rate_all"], *stored} == {None}
    assert said.count("--success 'NAME>=X'") == 1
    assert "success" not in cli.json("show", "c")["metrics"]
    assert "rescore c --success" in cli("show", "c").stdout


@pytest.mark.parametrize(
    ("names", "rule", "wins"),
    [
        ("correct tidy", "correct>=2", range(6)),
        ("correct@0.1 tidy@0.2", " reward >= 0.3 ", range(6)),
        ("tidy@0.2 short@1.4", "reward>=0.8", range(8)),  # 0.1 + 0.7 is just under 0.8.
        ("logs", "digits_1>=5", [5, 6, 7]),
    ],
)
def test_a_rule_names_a_function_a_part_or_the_reward(cli, rows, names, rule, wins):
    result, _, stored = collect(cli, *rows, *rewarded(names), "--success", rule)
    assert (stored, result["success_rate"]) == ([n in wins for n in range(8)], len(wins) / 8)


@pytest.mark.parametrize(("rule", "rate"), [("reward>=6", 0.25), ("jackpot>=1", 0.125)])
def test_a_rule_takes_an_environments_own_reward_and_a_part_that_only_a_win_reports(cli, rows, rule, rate):
    assert collect(cli, "--env", "game.py:Points", "--seeds", "0:8", "--success", rule)[0]["success_rate"] == rate


@pytest.mark.parametrize(("env", "rate"), [("Points", None), ("Race", 0.25)])
def test_a_function_added_to_an_environment_does_not_decide_its_success(cli, rows, write, env, rate):
    one = write("one.py", "def f(completion): return 1") + ":f"
    assert collect(cli, "--env", f"game.py:{env}", "--seeds", "0:8", "--reward", one)[0]["success_rate"] == rate


@pytest.mark.parametrize(
    ("rule", "message"),
    [("reward", "Quote it"), (">=1", "not NAME>=X"), ("reward>=nan", "not NAME>=X"), ("corect>=2", "mean 'correct'")],
)
def test_a_bad_rule_is_refused_before_weights_load(cli, rows, tiny_model, monkeypatch, rule, message):
    monkeypatch.setattr("grpoctl.session.weights.Weights.load", None)
    refused = cli("train", *rows, *rewarded("correct"), "--model", tiny_model, "--success", rule, status=2)
    assert message in refused.stderr
    assert cli.json("runs") == []


@pytest.mark.parametrize(("rule", "rate"), [("judge>=0.5", 1), ("reward>=2.5", 0.75), ("before_judge>=2.5", 0)])
def test_a_rule_comes_after_the_judge(cli, rows, server, rule, rate):
    server.answer = lambda _: json.dumps({"scores": [{"id": "attempt-1", "score": 0.5}]})
    judged = ["--judge", "wise", "--set", "judge.combine=add", "--success", rule]
    assert collect(cli, *rows, *rewarded("correct"), *judged)[0]["success_rate"] == rate


def test_rescore_takes_a_rule_and_passes_it_on_while_its_function_stays(cli, rows):
    collect(cli, *rows, *rewarded("correct tidy"))
    assert "mean 'correct'" in cli("rescore", "c", "--success", "corect>=2", status=2).stderr
    assert cli.json("rescore", "c", "--success", "correct>=2", "--name", "ruled")["success_rate"] == 0.75
    assert cli.json("rescore", "ruled", *rewarded("correct"))["success_rate"] == 0.75
    assert cli.json("rescore", "ruled", *rewarded("stars"), "--name", "stars")["success_rate"] is None
    assert "success" not in cli.json("show", "stars")["metrics"]


def test_compare_does_not_set_one_rules_successes_against_anothers(cli, rows):
    collect(cli, *rows, *rewarded("share"))
    cli("rescore", "c", "--success", "share>=0", "--name", "lax")
    assert "--success is" in cli("compare", "c", "lax", "--metric", "success", status=2).stderr
    assert cli.json("compare", "c", "lax")["pass_at_k"] == []


def test_a_rule_does_not_outlive_the_rewards_that_it_was_about(cli, rows, write):
    write("grpoctl.toml", '[reward]\nfunctions = ["r.py:stars"]\nsuccess = "reward>=10"')
    result, said, _ = collect(cli, *rows, *rewarded("passes"))
    assert (result["success_rate"], "was for other rewards" in said) == (0.75, True)


def test_check_does_not_take_the_worst_of_ten_stars_for_success(cli, rows, tiny_model):
    options = [*rows, *rewarded("stars"), "--model", tiny_model, "--split", "train", "--holdout", 0, "--tasks", 8]
    assert cli.json("check", *options)["policies"]["noop"]["successes"] == 0
    assert cli.json("check", *options, "--success", "stars>=10", status=1)["policies"]["noop"]["successes"] == 1


@pytest.fixture
def train(cli, write, tiny_model):
    def train(body, *options, status=0):
        write("many.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "n": n}) + "\n" for n in range(40)))
        write("f.py", f"def f(completion, n, trainer_state):\n    step = trainer_state.global_step\n    return {body}")
        task = ["--model", tiny_model, "--data", "many.jsonl", "--reward", "f.py:f", "--max-new-tokens", 1]
        sizes = ["--num-generations", 2, "--groups-per-step", 2, "--set", "grpo.patience=3"]
        return cli.json("train", *task, *sizes, "--name", "t", *options, status=status)

    return train


@pytest.mark.parametrize("first_seen", [1, 2], ids=["in training", "in the last validation"])
def test_a_scale_that_shows_late_withdraws_every_earlier_success(cli, train, first_seen):
    result = train(f"5 if step >= {first_seen} and n % 3 else 1", "--steps", 2)
    assert (result["start"]["success_rate"], result["test"]["success_rate"]) == (None, None)
    assert cli.json("sql", "SELECT DISTINCT success FROM episodes") == [{"success": None}]
    assert [name for name in cli.json("show", "t")["metrics"] if "success" in name] == []


def test_stored_groups_get_the_rule_of_the_run_that_trains_on_them(cli, rows, tiny_model):
    task = [*rows, *rewarded("stars"), "--model", tiny_model, "--max-new-tokens", 1, "--num-generations", 2]
    cli("collect", *task, "--name", "c")
    again = ["--from-run", "c", "--steps", 1, "--groups-per-step", 8, "--holdout", 0]
    cli("train", *again, "--name", "plain"), cli("train", *again, "--success", "stars>=10", "--name", "ruled")
    rates = cli.json("sql", "SELECT run, value FROM metrics WHERE name = 'success'")
    assert rates == [{"run": "ruled", "value": 1 / 8}]


def test_only_a_rule_can_call_a_constant_reward_solved(train):
    assert "--success" in train("3", "--steps", 9, status=1)["error"]
    assert train("3", "--steps", 9, "--success", "f>=3", "--name", "ruled")["ended"] == "solved"


@pytest.mark.parametrize(("body", "ended"), [("3", "solved"), ("1 if n % 3 else None", "finished")])
def test_a_run_that_an_earlier_release_began_keeps_its_rule_for_stopping(cli, train, monkeypatch, body, ended):
    with monkeypatch.context() as earlier:
        earlier.setattr("grpoctl.session.successes.one_is_the_top", lambda *_: True)
        earlier.setattr("grpoctl.session.successes.SourceSuccesses.at_the_top", lambda *_: True)
        train(body, "--steps", 1, "--groups-per-step", 8)
    with open_home() as home:
        provenance = get_run(home, "t").provenance
        del provenance["success_withdrawn"]
        update_run(home, "t", provenance=provenance)
    result = cli.json("resume", "t", "--steps", 9)
    assert (result["steps"], result["ended"]) == (3, ended)


def test_a_function_that_gives_none_when_wrong_does_not_solve_anything(cli, train):
    failed = train("1.0 if n % 3 else None", "--steps", 9, "--groups-per-step", 8, status=1)
    assert "return 0 and not None" in failed["error"]
    shown = cli.json("show", "t")
    assert {"unscored", "val/unscored", "test/unscored"} <= shown["metrics"].keys()
    assert shown["findings"][0]["name"] == "unscored episodes"
    cli("export", "t", "--out", "out")
    card, test = Path("out/README.md").read_text(), shown["result"]["test"]
    assert f"| unscored: no reward applied | {test['unscored']} | {test['unscored']} |" in card
    assert f"| success, of all episodes | {test['scored'] / test['episodes']:.0%} |" in card
    assert 0 < test["unscored"] < test["episodes"]


def test_a_run_with_an_unscored_episode_in_its_past_is_not_called_solved(train):
    result = train("None if step == 0 and n % 2 else 1", "--steps", 9, "--groups-per-step", 8, "--holdout", 0)
    assert (result["ended"], result["steps"]) == ("finished", 3)


def test_a_rule_on_a_part_goes_with_the_function_that_may_have_reported_it():
    assert carried_over("acc>=1", ["my.py:score"], ["my.py:score", "length"]) == "acc>=1"
    with pytest.warns(UserWarning, match="was for other rewards"):
        assert carried_over("acc>=1", ["my.py:score"], ["numeric"]) is None
