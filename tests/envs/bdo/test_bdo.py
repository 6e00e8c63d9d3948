import json
import random
from statistics import fmean

import pytest
from grpoctl.envs.bdo import Bdo
from grpoctl.envs.bdo.district import SCENARIOS, VILLAGES, District, Transfer, Village
from grpoctl.envs.bdo.month import play_month
from grpoctl.envs.bdo.officers import balanced
from grpoctl.envs.bdo.replies import MODES, Action, Decision, Malformed, read, write
from hypothesis import given
from hypothesis import strategies as st

from grpoctl import Message
from grpoctl.reporting.differences import paired


def play(task, policy):
    """The last step, and every prompt. A policy is a name or a constant reply."""
    env = Bdo()
    prompts = [env.reset(task)]
    while True:
        script = Bdo.policies.get(policy, lambda _: env.expert() if policy == "expert" else policy)
        step = env.step(Message("assistant", script([message.to_dict() for message in prompts[-1]])))
        if step.done:
            return step, prompts
        assert step.restart
        prompts.append(step.messages)


def rewards(tasks, policy):
    return {task.id: play(task, policy)[0].reward for task in tasks}


def constant(seed):
    stream = random.Random(seed)
    amount, mode, actions = stream.choice([600, 1000, 2000, 5000, 10_000]), stream.choice(MODES), []
    for name in ("trigger_field_audit", "dispatch_repair"):
        actions += [Action(name, village) for village in stream.sample(VILLAGES, stream.choice([0, 0, 2, 6]))]
    for village in stream.sample(VILLAGES, stream.choice([1, 3, 6, 6])):
        actions += [Action("allocate_funds", village, amount), Action("approve_batch", village, mode=mode)]
    return write(Decision(stream.uniform(0, 0.5), "Always.", actions))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_expert_beats_balanced_beats_nothing_beats_rubbish(scenario):
    years = Bdo(scenario=scenario).tasks("test")[:12]
    scores = [rewards(years, policy) for policy in ("rubbish", "noop", "balanced", "expert")]
    assert [paired(scores[i], scores[i + 1]).verdict for i in range(3)] == ["better"] * 3


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_none_of_200_constant_replies_beats_balanced(scenario):
    years = Bdo(scenario=scenario).tasks("test")[:2]
    best = max(fmean(rewards(years, constant(seed)).values()) for seed in range(200))
    assert fmean(rewards(years, "noop").values()) < best < fmean(rewards(years, "balanced").values())


def test_doing_nothing_is_no_success_even_where_the_baseline_does_worse():
    [task] = [task for task in Bdo().tasks("train") if task.id == "calm_year-666-month7"]
    nothing, baseline = play(task, "noop")[0], play(task, "balanced")[0]
    assert nothing.parts["env_reward"] > baseline.parts["env_reward"] and not nothing.success


def test_a_month_by_hand():
    district = District("calm_year", 0)
    district.villages, district.budget = {"Ash": Village("Ash", 0, fraud=0.2, scanner=0.8, need=4000)}, 6000
    district.queue = [Transfer("T1", "Ash", 400, fraudulent=True), Transfer("T2", "Ash", 200, fraudulent=False)]
    actions = [Action("allocate_funds", "Ash", 5450), Action("approve_batch", "Ash"), Action("reject_transfer", "T2")]
    result = play_month(district, [*actions, actions[0], Action("dispatch_repair", "Nowhere")])
    # 3,200 genuine and 250 false claims pass. Of the 2,000 left over, half is skimmed and half comes back.
    assert (result.need_met, result.leaked, result.refused) == pytest.approx((0.8, 1650 / 4000, 1000 / 4000))
    assert (result.solvency, result.failed_actions) == (pytest.approx(1050 / 1500), 2)


def test_an_audit_tells_fraud_from_a_broken_scanner_and_a_repair_mends_it():
    district = District("calm_year", 0)
    ash = district.villages["Ash"]
    ash.fraud, ash.scanner = 0.4, 0.3
    play_month(district, [Action("trigger_field_audit", "Ash"), Action("dispatch_repair", "Ash")])
    assert district.observation()["audits"] == {"Ash": {"fraud": 0.4, "scanner": 0.3}}
    assert ash.fraud < 0.25 and ash.scanner > 0.9


@pytest.mark.parametrize(("queue", "first"), [(["T7", "T8"], "trigger_field_audit"), ([], "dispatch_repair")])
def test_balanced_follows_its_rules(queue, first):
    nodes = [
        {"village": "Ash", "reported_demand": 4000, "biometric_signal": 0.9},
        {"village": "Bay", "reported_demand": 100, "biometric_signal": 0.5},
    ]
    flagged = [{"transfer_id": name} for name in queue]
    decision = balanced({"nodes": nodes, "treasury": {"district_budget": 9000}, "high_risk_queue": flagged})
    funding = [Action("allocate_funds", "Ash", 3400), Action("approve_batch", "Ash", mode="conservative")]
    assert decision.actions == [Action(first, "Bay"), *funding, *[Action("reject_transfer", "T7")] * bool(queue)]
    assert decision.fraud_level == pytest.approx(0.3)


def test_a_nearer_miss_costs_less_and_any_valid_reply_less_still():
    valid = write(Decision(1, "", [Action("allocate_funds", "Ash", 10**9), *[Action("reject_transfer", "?")] * 50]))
    replies = ["No.", valid[:60], "{}", valid.replace('"amount"', '"sum"'), f"Sure: {valid}", f"```json\n{valid}\n```"]
    scores = [play(Bdo().tasks("train")[0], reply)[0].reward for reply in replies]
    assert scores == sorted(set(scores)) and (scores[0], scores[-2]) == (-2.0, -0.2)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["Ash", "allocate_funds"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "params", "village", "amount"]), inner),
    max_leaves=6,
)


@given(JSON, JSON)
def test_any_json_is_a_decision_or_a_graded_penalty(level, actions):
    found = read(json.dumps({"predicted_fraud_level": level, "thought_process": "", "actions": actions}))
    assert -2 <= found.penalty <= -0.2 if isinstance(found, Malformed) else 0 <= found.fraud_level <= 1


def test_a_decision_is_made_in_the_state_that_the_baseline_reaches():
    year, decision = Bdo(mode="year").tasks("train")[5], Bdo().tasks("train")[5]
    prompts = play(year, "balanced")[1]
    assert len(prompts) == 12 and {len(prompt) for prompt in prompts} == {2}
    assert play(decision, "noop")[1] == [prompts[decision.data["first_month"] - 1]] != prompts[:1]


@pytest.mark.parametrize(
    ("command", "recipe", "replies"),
    [("eval", "bdo", 12), ("collect", "bdo", 1), ("eval", "bdo-small", 1), ("eval", "bdo-years", 12)],
)
def test_held_out_tasks_are_years_and_training_tasks_decisions(cli, command, recipe, replies):
    assert cli.json(command, "--recipe", recipe, "--policy", "expert", "--seeds", "0:2")["success_rate"] == 1
    for row in cli.json("sql", "select messages from episodes"):
        messages = json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
        assert sum(message["role"] == "assistant" for message in messages) == replies


def test_check_passes_and_plays_the_cheats(cli, tiny_model):
    result = cli.json("check", "--env", "bdo", "--model", tiny_model)
    assert result["passed"] and "cheat: allocate a negative amount" in result["policies"]
