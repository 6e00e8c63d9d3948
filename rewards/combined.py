"""A weighted mean of the rules that need no reference answer."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from .formats import JsonSchema, ThinkFormat, ToolCall
from .rule import OPTIONS, Reply, Rule
from .style import Length, Repetition

_RULES = {
    "think_format": ThinkFormat(),
    "length": Length(),
    "repetition": Repetition(),
    "json_schema": JsonSchema(),
    "tool_call": ToolCall(),
}


@dataclass(frozen=True, config=OPTIONS)
class Combined(Rule):
    """Each option is the weight of the rule of that name."""

    think_format: NonNegativeFloat = 0.5
    length: NonNegativeFloat = 0.25
    repetition: NonNegativeFloat = 0.25
    json_schema: NonNegativeFloat = 0.0
    tool_call: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        if not self._weights():
            raise ValueError("every weight is 0")

    @property
    def checked_columns(self) -> list[str]:
        return [column for name in self._weights() for column in _RULES[name].checked_columns]

    def check_row(self, row: Mapping[str, Any]) -> None:
        for name in self._weights():
            _RULES[name].check_row(row)

    def score(self, reply: Reply) -> float:
        weights = self._weights()
        total = sum(weight * (_RULES[name].score(reply) or 0.0) for name, weight in weights.items())
        return total / sum(weights.values())

    def _weights(self) -> dict[str, float]:
        return {name: weight for name in _RULES if (weight := getattr(self, name))}
