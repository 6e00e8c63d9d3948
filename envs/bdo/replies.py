"""Reading and writing the officer's JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

KEYS = ("predicted_fraud_level", "thought_process", "actions")
PARAMS = {
    "allocate_funds": ("village", "amount"),
    "approve_batch": ("village", "mode"),
    "reject_transfer": ("transfer_id",),
    "trigger_field_audit": ("village",),
    "dispatch_repair": ("village",),
}
MODES = ("conservative", "permissive")
MAX_AMOUNT = 10**9
WORST = -2.0


@dataclass(frozen=True)
class Action:
    """`target` is a village or a transfer's id."""

    name: str
    target: str
    amount: float = 0
    mode: str = "conservative"


@dataclass(frozen=True)
class Decision:
    fraud_level: float
    thought: str
    actions: Sequence[Action] = ()


@dataclass(frozen=True)
class Malformed:
    penalty: float
    reason: str


def write(decision: Decision) -> str:
    def params(action: Action) -> dict[str, object]:
        return {key: getattr(action, key, action.target) for key in PARAMS[action.name]}

    actions = [{"name": action.name, "params": params(action)} for action in decision.actions]
    return compact(dict(zip(KEYS, (round(decision.fraud_level, 2), decision.thought, actions), strict=True)))


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def read(reply: str) -> Decision | Malformed:
    """A code fence around the object is let pass."""
    text = reply.strip().removeprefix("```json").strip("`").strip()
    try:
        value, end = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return Malformed(WORST + 0.2 * sum(f'"{key}"' in text for key in KEYS), "no JSON object")
    level, thought, listed = (value.get(key) for key in KEYS)
    actions = [_action(item) for item in listed] if isinstance(listed, list) else [None]
    marks = (_between(level, 0, 1), isinstance(thought, str), fmean(map(bool, actions)) if actions else 1)
    if wrong := [key for key, mark in zip(KEYS, marks, strict=True) if mark < 1]:
        return Malformed(-1.2 + 0.3 * sum(marks), f"missing or wrong: {', '.join(wrong)}")
    if not text.startswith("{") or end < len(text):
        return Malformed(-0.2, "text around the JSON object")
    return Decision(level, thought, [action for action in actions if action])


def _action(item: Any) -> Action | None:
    name, params = (item.get("name"), item.get("params")) if isinstance(item, dict) else (None, None)
    if not (isinstance(name, str) and name in PARAMS and isinstance(params, dict) and {*params} == {*PARAMS[name]}):
        return None
    target = PARAMS[name][0]
    action = Action(name, params[target], **{key: value for key, value in params.items() if key != target})
    sound = isinstance(action.target, str) and _between(action.amount, 0, MAX_AMOUNT) and action.mode in MODES
    return action if sound else None


def _between(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and bool(low <= value <= high)
