"""What a month's actions cost and do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .district import District, Village
from .replies import Action

FEES = {
    "allocate_funds": 0,
    "approve_batch": 50,
    "reject_transfer": 50,
    "trigger_field_audit": 400,
    "dispatch_repair": 600,
}
RESERVE = 1500
REPAIRED = 0.98
FRAUD_LEFT_BY_AUDIT = 0.5
FALSE_CLAIMS_PASSING_SCANNER = 0.25
OPPORTUNISTS = 0.2  # False claims, as a share of need, that only an unchecked batch attracts.
PAID_WITHOUT_APPROVAL = 0.5
SURPLUS_SKIMMED = 0.5


@dataclass(frozen=True)
class Result:
    """The first three are shares of the month's true need, at most 1."""

    need_met: float
    leaked: float
    refused: float
    solvency: float
    failed_actions: int

    @property
    def reward(self) -> float:
        return 0.4 * self.need_met + 0.35 * (1 - self.leaked) + 0.15 * (1 - self.refused) + 0.1 * self.solvency


def play_month(district: District, actions: Sequence[Action]) -> Result:
    """Take the actions in order, pay out, and move the district on to the next month."""
    month = _Month(district)
    failed = sum(not month.take(action) for action in actions)
    result = month.close(failed)
    district.next_month()
    return result


def passing_claims(village: Village, mode: str | None) -> tuple[float, float]:
    """The genuine and the false claims that a batch would pay."""
    if mode == "permissive":
        return village.need, village.false_claims + village.need * OPPORTUNISTS
    return village.need * village.scanner, village.false_claims * FALSE_CLAIMS_PASSING_SCANNER


class _Month:
    def __init__(self, district: District) -> None:
        self._district = district
        self._funds: defaultdict[str, float] = defaultdict(float)
        self._modes: dict[str, str] = {}
        self._taken: set[tuple[str, str]] = set()
        self._delivered = self._leaked = self._refused = 0.0
        district.audits = {}

    def take(self, action: Action) -> bool:
        """False for an action that repeats another, names nothing that exists or cannot be paid for."""
        district, key = self._district, (action.name, action.target)
        targets = [t.id for t in district.queue] if action.name == "reject_transfer" else district.villages
        if key in self._taken or action.target not in targets or district.budget < FEES[action.name]:
            return False
        self._taken.add(key)
        district.budget -= FEES[action.name]
        if action.name != "reject_transfer":
            self._act_on(district.villages[action.target], action)
        return True

    def close(self, failed: int) -> Result:
        district = self._district
        for name, funds in self._funds.items():
            self._pay_batch(district.villages[name], funds, self._modes.get(name))
        for transfer in district.queue:
            if ("reject_transfer", transfer.id) in self._taken:
                self._refused += 0 if transfer.fraudulent else transfer.amount
            else:
                district.budget -= transfer.amount
                self._leaked += transfer.amount if transfer.fraudulent else 0
        need = sum(village.need for village in district.villages.values())
        met, leaked, refused = (min(money / need, 1.0) for money in (self._delivered, self._leaked, self._refused))
        return Result(met, leaked, refused, min(max(district.budget / RESERVE, 0.0), 1.0), failed)

    def _act_on(self, village: Village, action: Action) -> None:
        if action.name == "allocate_funds":
            self._funds[village.name] = min(action.amount, self._district.budget)
            self._district.budget -= self._funds[village.name]
        elif action.name == "approve_batch":
            self._modes[village.name] = action.mode
        elif action.name == "dispatch_repair":
            village.scanner = REPAIRED
        else:
            found = {"fraud": round(village.fraud, 2), "scanner": round(village.scanner, 2)}
            self._district.audits[village.name] = found
            village.fraud *= FRAUD_LEFT_BY_AUDIT

    def _pay_batch(self, village: Village, funds: float, mode: str | None) -> None:
        genuine, false = passing_claims(village, mode)
        share = min(funds / (genuine + false), 1.0) * (1 if mode else PAID_WITHOUT_APPROVAL)
        skimmed = max(funds - genuine - false, 0) * SURPLUS_SKIMMED
        self._delivered += genuine * share
        self._refused += (village.need - genuine) * share
        self._leaked += false * share + skimmed
        self._district.budget += funds - (genuine + false) * share - skimmed
