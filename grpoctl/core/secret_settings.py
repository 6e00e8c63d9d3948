"""Settings as they are stored, where each secret is the name of a variable, and as they are used.

A user names the variable with `env:NAME`. A secret that was given as it is gets a mark that names one of ours.
"""

import itertools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from .errors import UsageError
from .scrubbing import SCRUBBED, credentials_in, distinctive, notice_environment, remember, spans_of
from .secrets import Span, is_secret, joined, secrets_in, snake_case

Table = dict[str, Any]
"""Settings, nested or by dotted keys."""

Secrets = dict[str, str]
"""Each by the variable that its mark names."""

REFERENCE = "env:"
MARK = re.compile(r"<secret (?P<number>number )?\$(?P<variable>GRPOCTL_\w+)>")
OF_ANY_SOURCE = r"(?:mix\.[^.]+\.)?"
# Settings that pass a user's own arguments on. The group holds those arguments' names.
ARGUMENTS = re.compile(
    OF_ANY_SOURCE
    + r"(?:env\.(?:args|mcp|agent_command)|reward\.args\.[^.]*|\w+\.extra_body|(?:sandbox|sampler)\.arguments)"
    + r"((?:\..*)?)"
)
# A model reads these, so an example of a key or a URL in them is not taken for a real one.
PROSE = re.compile(OF_ANY_SOURCE + r"(?:rollout\.(?:system|prefill|chat_template_kwargs)|data\.prompt|judge\.rubric)")


def hidden(settings: Mapping[str, Any]) -> tuple[Table, Secrets]:
    """The settings with a mark for each secret, and those secrets, which are scrubbed from now on."""
    marker = _Marker(settings)
    marked = _mapped(settings, marker.by_name_or_shape)
    return _mapped(marked, marker.by_value), marker.secrets


def restored(settings: Mapping[str, Any], secrets: Secrets) -> Table:
    """Undo `hidden`, as far as `secrets` go."""
    return _mapped(settings, lambda _, value: _filled(value, secrets.get))


def revealed(settings: Mapping[str, Any]) -> Table:
    """The settings with every variable read. They are for use, and must never be stored."""
    places = marks(settings)
    if missing := [variable for variable in places if not os.environ.get(variable)]:
        raise UsageError(
            f"The secret in {' and '.join(dict.fromkeys(map(places.__getitem__, missing)))} was not stored.\n"
            f"Give it again: export {' '.join(f'{variable}=...' for variable in missing)}"
        )
    remember(*(os.environ[variable] for variable in places))

    def read(key: str, value: Any) -> Any:
        if _is_reference(key, value):
            return _referred_to(key, value.removeprefix(REFERENCE))
        return _filled(value, os.environ.get)

    return _mapped(settings, read)


def comparable(settings: Mapping[str, Any]) -> Table:
    """A form that is equal for settings that differ only in their secrets, or in how those were given."""

    def blank(key: str, value: Any) -> Any:
        if _is_reference(key, value) and _named_secret(key, value):
            return SCRUBBED
        return MARK.sub(SCRUBBED, value) if isinstance(value, str) else value

    return _mapped(hidden(settings)[0], blank)


def marks(settings: Mapping[str, Any]) -> dict[str, str]:
    """Where each mark stands, by its variable."""
    places: dict[str, str] = {}
    _mapped(settings, lambda key, value: places.update({mark["variable"]: key for mark in MARK.finditer(str(value))}))
    return places


class _Marker:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.secrets: Secrets = {}
        self._taken = {mark["variable"] for mark in MARK.finditer(str(settings))}
        self._values = notice_environment()

    def by_name_or_shape(self, key: str, value: Any) -> Any:
        if _is_reference(key, value):
            remember(os.environ.get(value.removeprefix(REFERENCE), ""))
        elif _named_secret(key, value) and not MARK.search(str(value)):
            return self._mark(key, value)
        elif isinstance(value, str) and (ARGUMENTS.fullmatch(key) or ("://" in value and not PROSE.match(key))):
            return self._marked(key, value, secrets_in(value))
        return value

    def by_value(self, key: str, value: Any) -> Any:
        """Mark known secrets under any name, as the shell leaves them in `--env-arg header=$API_KEY`."""
        if isinstance(value, str) and (ARGUMENTS.fullmatch(key) or PROSE.match(key)):
            return self._marked(key, value, spans_of(distinctive(self._values), value))
        return value

    def _marked(self, key: str, text: str, spans: list[Span]) -> str:
        marked, place = "", 0
        earlier = spans_of(MARK, text)
        for span in joined([s for s in spans if not any(s.start < e.end and e.start < s.end for e in earlier)]):
            secret = text[span.start : span.end]
            marked += text[place : span.start] + self._mark(key if secret == text else f"{key}.{span.name}", secret)
            place = span.end
        remember(*credentials_in(text))
        return marked + text[place:]

    def _mark(self, key: str, secret: str | int) -> str:
        base = f"GRPOCTL_{snake_case(key.replace('.args.', '.', 1)).upper()}"
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        self._taken.add(variable := next(name for name in names if name not in self._taken))
        self.secrets[variable] = str(secret)
        self._values |= {str(secret)}
        remember(str(secret))
        return f"<secret {'number ' * isinstance(secret, int)}${variable}>"


def _mapped(table: Mapping[str, Any], change: Callable[[str, Any], Any]) -> Table:
    """Apply `change` to each text and whole number, with its dotted key. In a list, `--flag` names the next item."""

    def walk(key: str, value: Any) -> Any:
        if not value or isinstance(value, (bool, float)):  # Most settings, and every listing of runs comes here.
            return value
        if isinstance(value, Mapping):
            return {name: walk(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            flags = ["", *(f".{item}" if re.fullmatch(r"--[\w-]+", str(item)) else "" for item in value)]
            return [walk(key if own else key + flag, v) for v, flag, own in zip(value, flags, flags[1:], strict=False)]
        return change(key, value)

    return {name: walk(name, value) for name, value in table.items()}


def _named_secret(key: str, value: Any) -> bool:
    arguments = ARGUMENTS.fullmatch(key)
    value = "any text at all, 0" if _is_reference(key, value) else value
    return bool(arguments and any(is_secret(name, value) for name in arguments[1].split(".")))


def _is_reference(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(rf"{REFERENCE}\S*", value) and ARGUMENTS.fullmatch(key))


def _filled(value: Any, find: Callable[[str], str | None]) -> Any:
    if not isinstance(value, str):
        return value
    filled = MARK.sub(lambda mark: find(mark["variable"]) or mark[0], value)
    whole = MARK.fullmatch(value)
    return int(filled) if whole and whole["number"] and filled.isdecimal() else filled


def _referred_to(key: str, variable: str) -> str:
    if not variable.isidentifier():  # It may be the secret itself, after `env:$NAME`, so it is not repeated.
        raise UsageError(f"{key} begins with env:, which takes the name of a variable, without a $: env:API_KEY")
    if not (value := os.environ.get(variable)):
        raise UsageError(f"{key} is env:{variable}, but that variable is empty or not set: export {variable}=...")
    remember(value)
    return value
