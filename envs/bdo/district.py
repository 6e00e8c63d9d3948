"""The district, and what each month brings. Stored runs depend on these streams."""

import random
from dataclasses import dataclass
from statistics import fmean
from typing import Any

SCENARIOS = ("calm_year", "black_swan", "fraud_syndicate", "rapid_migration")
VILLAGES = ("Ash", "Bay", "Elm", "Fen", "Oak", "Rye")
MONTHS = 12
GRANT = 14_000
OPENING_BALANCE = 5000
MAX_QUEUE = 3


@dataclass
class Village:
    """`fraud` is the share of claims that are false; `scanner` the share of true claimants that it recognises."""

    name: str
    usual_need: float
    fraud: float
    scanner: float
    need: float = 0.0
    reported_demand: int = 0
    signal: float = 0.0

    @property
    def false_claims(self) -> float:
        return self.need * self.fraud / (1 - self.fraud)


@dataclass(frozen=True)
class Transfer:
    id: str
    village: str
    amount: int
    fraudulent: bool


class District:
    """Each month has its own stream and draws the same numbers whatever was done, so all policies meet one year."""

    def __init__(self, scenario: str, seed: int) -> None:
        self._scenario, self._seed = scenario, seed
        self.month, self.budget = 0, float(OPENING_BALANCE)
        self.queue: list[Transfer] = []
        self.audits: dict[str, dict[str, float]] = {}
        stream = self._stream()
        self.villages = {
            name: Village(name, stream.uniform(300, 700), stream.uniform(0.04, 0.25), stream.uniform(0.88, 0.98))
            for name in VILLAGES
        }
        self._marked = stream.sample(VILLAGES, 3)  # Where the scenario strikes.
        self._onset = stream.randint(3, 8)
        self.next_month()

    @property
    def fraud_level(self) -> float:
        return fmean(village.fraud for village in self.villages.values())

    def observation(self) -> dict[str, Any]:
        return {
            "nodes": [
                {"village": v.name, "reported_demand": v.reported_demand, "biometric_signal": v.signal}
                for v in self.villages.values()
            ],
            "treasury": {"district_budget": int(self.budget)},
            "high_risk_queue": [{"transfer_id": t.id, "village": t.village, "amount": t.amount} for t in self.queue],
            **({"audits": self.audits} if self.audits else {}),
        }

    def next_month(self) -> None:
        self.month += 1
        self.budget = min(self.budget, GRANT) + GRANT
        stream = self._stream()
        in_hardship = stream.choice(VILLAGES)
        for village in self.villages.values():
            village.fraud += stream.uniform(-0.01, 0.025)
            village.scanner *= 0.55 if stream.random() < 0.02 else 0.995
            village.need = village.usual_need * stream.uniform(0.8, 1.2)
            village.need += stream.uniform(8000, 12_000) if village.name == in_hardship else 0
            if village.name in self._marked:
                self._strike(village)
            village.fraud = min(max(village.fraud, 0.02), 0.65)
            village.reported_demand = int(round((village.need + village.false_claims) * stream.uniform(0.95, 1.05), -2))
            village.signal = round(min(max(village.scanner * (1 - village.fraud) + stream.gauss(0, 0.03), 0), 1), 2)
        self.queue = self._flagged(stream)

    def _strike(self, village: Village) -> None:
        since = self.month - self._onset
        if self._scenario == "black_swan" and 0 <= since < 3:
            village.need += 3000 / (since + 1)
            village.scanner *= 1 if since else 0.65
        elif self._scenario == "fraud_syndicate":
            village.fraud += 0.07
        elif self._scenario == "rapid_migration":
            village.usual_need *= 1.07
            village.scanner *= 0.96  # Newcomers are not enrolled.

    def _flagged(self, stream: random.Random) -> list[Transfer]:
        """Fraud and bad scanners both raise flags. The riskiest come first, and are more often the frauds."""
        flagged = []
        for village, number in zip(
            self.villages.values(), stream.sample(range(10, 100), len(self.villages)), strict=True
        ):
            chance, risk, amount = stream.random(), stream.random(), stream.randint(3, 9) * 100
            fraudulent = chance < village.fraud
            if chance < village.fraud + 0.5 * (1 - village.scanner):
                flagged.append((risk + 0.5 * fraudulent, Transfer(f"T{number}", village.name, amount, fraudulent)))
        return [transfer for _, transfer in sorted(flagged, key=lambda pair: -pair[0])[:MAX_QUEUE]]

    def _stream(self) -> random.Random:
        return random.Random(f"bdo {self._scenario} {self._seed} {self.month}")
