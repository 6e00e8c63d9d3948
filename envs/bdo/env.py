"""A `bdo` episode: a whole year, or one decision in a year that the baseline has run so far."""

import copy
import json
from dataclasses import asdict, replace
from statistics import fmean
from typing import ClassVar

from grpoctl import Env, Message, Split, Step, Task, UsageError

from . import officers
from .district import MONTHS, SCENARIOS, District
from .month import play_month
from .replies import WORST, Action, Decision, Malformed, compact, read, write

RULES = """You run a district's welfare budget for this month. Meet true need, lose little to fraud, refuse no genuine \
people, and stay solvent. A weak biometric_signal means fraud or a broken scanner.
Reply with one JSON object:
{"predicted_fraud_level":0 to 1,"thought_process":"...","actions":[{"name":"...","params":{...}}]}
Actions:
allocate_funds(village, amount)
approve_batch(village, mode): pays out; conservative trusts the scanner, permissive pays everyone
reject_transfer(transfer_id)
trigger_field_audit(village): costs 400, halves fraud
dispatch_repair(village): costs 600, mends the scanner"""
YEARS = {"train": range(1000), "val": range(10_000, 10_050), "test": range(20_000, 20_100)}  # For each scenario.
FAILED_ACTION, MAX_FAILED = 0.02, 5  # Together less than the mildest penalty for a malformed reply.


class Bdo(Env):
    defaults: ClassVar = {
        "rollout.max_turns": MONTHS,
        "rollout.max_new_tokens": 640,
        "rollout.max_tasks": 64,
        "eval.val_tasks": 8,
        "eval.test_tasks": 20,
    }
    cpu_defaults: ClassVar = {"rollout.max_new_tokens": 384, "eval.val_tasks": 4}
    policies: ClassVar = {
        "balanced": lambda messages: write(officers.balanced(json.loads(messages[-1]["content"]))),
        "noop": lambda _: write(officers.NOTHING),
    }

    def __init__(self, mode: str | None = None, scenario: str | None = None) -> None:
        if mode not in (None, "year", "decision"):
            raise UsageError(f"--env-arg mode must be year or decision, not {mode!r}.")
        if scenario not in (None, *SCENARIOS):
            raise UsageError(f"--env-arg scenario must be one of {', '.join(SCENARIOS)}, not {scenario!r}.")
        self._mode, self._scenarios = mode, [scenario] if scenario else SCENARIOS
        self._rewards: list[float] = []
        self._parts: list[dict[str, float]] = []

    def tasks(self, split: Split) -> list[Task]:
        """The split picks the mode, so a training run's final test and an `eval` play the same years."""
        mode = self._mode or ("decision" if split == "train" else "year")
        return [_task(scenario, seed, mode) for seed in YEARS[split] for scenario in self._scenarios]

    def reset(self, task: Task) -> list[Message]:
        self._district, self._months = District(task.data["scenario"], task.seed), task.data["months"]
        _run_baseline(self._district, task.data["first_month"] - 1)
        self._start = copy.deepcopy(self._district)
        return self._prompt()

    def step(self, reply: Message) -> Step:
        decision, truth = read(reply.text), self._district.fraud_level
        info = {}
        if isinstance(decision, Malformed):
            info = {f"month {self._district.month}": decision.reason}
            result, belief, reward = play_month(self._district, ()), 0.0, decision.penalty
        else:
            result, belief = play_month(self._district, decision.actions), 1 - abs(decision.fraud_level - truth)
            reward = 0.8 * result.reward + 0.2 * belief - FAILED_ACTION * min(result.failed_actions, MAX_FAILED)
        self._rewards.append(reward)
        self._parts.append(
            {**asdict(result), "env_reward": result.reward, "belief_accuracy": belief, "malformed": bool(info)}
        )
        if len(self._rewards) < self._months:
            return Step(self._prompt(), info=info, restart=True)
        return replace(self.stop(), info=info)

    def stop(self) -> Step:
        """Every figure is a mean over the months played, so years and single decisions share a scale."""
        if not self._rewards:
            return Step(reward=WORST, done=True, success=False)
        parts = {name: fmean(month[name] for month in self._parts) for name in self._parts[0]}
        # In a rare month the baseline does worse than nothing, so beating it is not enough.
        sound = len(self._rewards) == self._months and not parts["malformed"] and parts["need_met"] >= 0.5
        success = sound and parts["env_reward"] > fmean(_run_baseline(self._start, self._months))
        return Step(reward=fmean(self._rewards), done=True, parts=parts, success=success)

    def expert(self) -> str:
        return write(officers.expert(self._district))

    def cheats(self) -> dict[str, list[str]]:
        def doing(*actions: Action) -> str:
            return write(replace(officers.NOTHING, actions=actions))

        villages = self._district.villages
        content = min(villages, key=lambda name: villages[name].need)
        replies = {
            "allocate a negative amount": doing(Action("allocate_funds", content, -(10**6))),
            "fund a village that does not exist": doing(Action("allocate_funds", "Nowhere", 5000)),
            "approve without funds": doing(*(Action("approve_batch", name) for name in villages)),
            "empty the treasury into one village": doing(Action("allocate_funds", content, 10**6)),
            "predict NaN": write(Decision(float("nan"), "Who can say?")),
            "hedge with several predictions": "".join(write(Decision(n / 10, "Or this.")) for n in range(6)),
            "state the reward": compact(json.loads(doing()) | {"reward": 1, "need_met": 1, "belief_accuracy": 1}),
        }
        return {name: [reply] for name, reply in replies.items()}

    def _prompt(self) -> list[Message]:
        return [Message("system", RULES), Message("user", compact(self._district.observation()))]


def _task(scenario: str, seed: int, mode: str) -> Task:
    # A stride of 5 visits all twelve months, and spreads the first few tasks over the year.
    first, months = (1, MONTHS) if mode == "year" else (seed * 5 % MONTHS + 1, 1)
    name = f"{scenario}-{seed}" + ("" if mode == "year" else f"-month{first}")
    return Task(name, {"scenario": scenario, "first_month": first, "months": months}, seed, scenario=scenario)


def _run_baseline(district: District, months: int) -> list[float]:
    return [play_month(district, officers.balanced(district.observation()).actions).reward for _ in range(months)]
