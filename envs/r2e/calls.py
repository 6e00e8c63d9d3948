"""The text form of a tool call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_FUNCTION = re.compile(r"<function\s*=\s*([^<>]+)>")
_PART = re.compile(r"</function>|<function\s*=|<parameter\s*=\s*([^<>]+)>(.*?)</parameter>", re.DOTALL)


@dataclass(frozen=True)
class Call:
    name: str
    parameters: Mapping[str, str]

    def __str__(self) -> str:
        lines = (f"<parameter={key}>{value}</parameter>\n" for key, value in self.parameters.items())
        return f"<function={self.name}>\n{''.join(lines)}</function>"


def first_call(reply: str) -> Call | None:
    """Values keep their white space."""
    function = _FUNCTION.search(reply)
    if function is None:
        return None
    parameters = {}
    for part in _PART.finditer(reply, function.end()):
        if part[1] is None:
            break
        parameters[part[1].strip()] = part[2]
    return Call(function[1].strip(), parameters)
