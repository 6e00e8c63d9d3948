"""Given the calls that the tests make of one original function, answers with further calls and what they give."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .calling import RAISED, SECONDS, STOPPED, answer, find, pack, prepare, serve, unpack
from .values import describe, is_plain
from .varying import Varier

ORIGINS, TRIES, KEPT, ENOUGH, SLACK = 24, 300, 24, 4, 20
STATEMENT_CHARACTERS = 2000

Call = dict[str, Any]


class Inventor:
    def __init__(self, module: str, name: str, calls: list[Call]) -> None:
        self._module, self._name = module, name
        self._known = {describe(unpack(call["arguments"])) for call in calls}
        self._patience = ENOUGH

    def invent(self, origins: list[Call]) -> list[Call]:
        """Calls varied from `origins`. Those with the commonest answer form a group, if a test shows that answer."""
        near = [*self._variations(origins, 0)]
        commonest, count = _commonest(near)
        if len(near) - count < ENOUGH and not (count >= ENOUGH and commonest.startswith(RAISED)):
            near += self._variations(origins, SLACK)
        usual = {_commonest(near)[0]} & {origin["answer"] for origin in origins}
        # A call whose answer differs from its origin's also shows up code that looks at only some of its arguments.
        near.sort(key=lambda call: call["answer"] == call["origin"]["answer"])
        common = [call | {"group": call["answer"]} for call in near if call["answer"] in usual]
        return [*common[:KEPT], *[call for call in near if call["answer"] not in usual][:KEPT]]

    def _variations(self, origins: list[Call], slack: int) -> Iterator[Call]:
        """Options keep their values, unless the function has only options. A call raises only if its origin does."""
        function = find(self._module, self._name)
        signature = inspect.signature(function)
        given = [signature.bind(*args, **named).arguments for args, named in (unpack(c["arguments"]) for c in origins)]
        required = [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]
        varier = Varier(given, required or [*signature.parameters], slack)
        for origin, arguments in [*zip(origins, given, strict=True)] * (TRIES // len(origins)):
            packed = pack(function, varier.vary(arguments))
            if self._patience and (key := describe(unpack(packed))) not in self._known:
                self._known.add(key)
                text = answer(self._module, self._name, packed, SECONDS / 10)  # A solution may be much slower.
                self._patience -= text == STOPPED
                if text == origin["answer"] or not (text.startswith(RAISED) or origin["answer"].startswith(RAISED)):
                    yield {"arguments": packed, "answer": text, "origin": origin}


def _commonest(calls: list[Call]) -> tuple[str, int]:
    return Counter(call["answer"] for call in calls).most_common(1)[0] if calls else ("", 0)


def _statement(module: str, name: str, packed: str) -> str | None:
    """Python that ends the function as this call ends, for the cheat that hard-codes it."""
    try:
        positional, named = unpack(packed)
        result = find(module, name)(*positional, **named)
    except BaseException as error:
        return f"raise {type(error).__name__}"
    return f"return {result!r}" if is_plain(result) and len(repr(result)) < STATEMENT_CHARACTERS else None


def _invent(request: dict[str, Any]) -> dict[str, Any]:
    module, name = request["module"], request["name"]
    prepare(module)
    calls = [call | {"answer": answer(module, name, call["arguments"])} for call in request["calls"]]
    # The tests' own calls come first, as they spell out their answers. Within each kind, any few are well spread.
    order = sorted(range(len(calls)), key=lambda at: (calls[at]["test"] is None, at * 0.618 % 1))
    usable = [calls[at] for at in order if calls[at]["answer"] != STOPPED]
    inventor, seen, hidden = Inventor(module, name, calls), [], []
    for raising in (False, True):
        if origins := [call for call in usable if call["answer"].startswith(RAISED) is raising][:ORIGINS]:
            seen += origins
            hidden += [call | {"origin": seen.index(call["origin"])} for call in inventor.invent(origins)]
    table = {call["key"]: text for call in calls if (text := _statement(module, name, call["arguments"]))}
    return {"seen": seen, "hidden": hidden, "table": table}


def main() -> None:
    serve(_invent)
