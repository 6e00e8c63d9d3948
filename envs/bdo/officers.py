"""Scripted officers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from .district import District, Village
from .month import FEES, FRAUD_LEFT_BY_AUDIT, REPAIRED, RESERVE, passing_claims
from .replies import MODES, Action, Decision

NOTHING = Decision(0.5, "Wait.")
EXPERT_VILLAGES = 3  # More would add little reward, and many tokens to every warm start.


def balanced(observation: Mapping[str, Any]) -> Decision:
    """Rules of thumb, on what a policy sees."""
    nodes, queue = observation["nodes"], observation["high_risk_queue"]
    weakest = min(nodes, key=lambda node: node["biometric_signal"])
    neediest = max(nodes, key=lambda node: node["reported_demand"])
    actions = []
    if queue and weakest["biometric_signal"] < 0.7:
        actions.append(Action("trigger_field_audit", weakest["village"]))
    elif weakest["biometric_signal"] < 0.55:
        actions.append(Action("dispatch_repair", weakest["village"]))
    amount = min(max(round(0.85 * neediest["reported_demand"]), 2000), observation["treasury"]["district_budget"])
    actions += [Action("allocate_funds", neediest["village"], amount), Action("approve_batch", neediest["village"])]
    actions += [Action("reject_transfer", transfer["transfer_id"]) for transfer in queue[:1]]
    level = min(max(1 - fmean(node["biometric_signal"] for node in nodes), 0.12), 0.9)
    return Decision(level, f"{_walk_to(neediest['village'], nodes)} asks most.", actions)


def expert(district: District) -> Decision:
    """Knows the hidden state, and looks no further than this month."""
    villages = sorted(district.villages.values(), key=lambda village: -village.need)[:EXPERT_VILLAGES]
    actions = [Action("reject_transfer", transfer.id) for transfer in district.queue if transfer.fraudulent]
    owed = sum(transfer.amount for transfer in district.queue if not transfer.fraudulent)
    spare = district.budget - RESERVE - owed - FEES["reject_transfer"] * len(actions)
    for village in villages:
        care, mode, claims = _plan(village)
        fees = sum(FEES[name] for name in [*care, "approve_batch"])
        if (amount := int(min(claims, spare - fees) // 100 * 100)) > 0:
            actions += [Action(name, village.name) for name in care]
            actions += [
                Action("allocate_funds", village.name, amount),
                Action("approve_batch", village.name, mode=mode),
            ]
            spare -= amount + fees
    thought = f"{_walk_to(villages[0].name, district.observation()['nodes'])} needs most."
    return Decision(district.fraud_level, thought, actions)


def _walk_to(village: str, nodes: Sequence[Mapping[str, Any]]) -> str:
    """Read out the demands up to the village's. A small model soon learns where to stop, but not to name it at once."""
    last = [node["village"] for node in nodes].index(village)
    return ", ".join(f"{node['village']} {node['reported_demand']}" for node in nodes[: last + 1]) + f": {village}"


def _plan(village: Village) -> tuple[list[str], str, float]:
    """What to mend first, how to approve, and the claims that will then pass."""
    care = []
    if village.false_claims > 1500:
        care.append("trigger_field_audit")
        village = replace(village, fraud=village.fraud * FRAUD_LEFT_BY_AUDIT)
    if village.need * (1 - village.scanner) > 1000:
        care.append("dispatch_repair")
        village = replace(village, scanner=REPAIRED)
    claims = {mode: passing_claims(village, mode) for mode in MODES}
    mode = max(claims, key=lambda mode: 1.5 * claims[mode][0] - claims[mode][1])  # A refusal also leaves need unmet.
    return care, mode, sum(claims[mode])
