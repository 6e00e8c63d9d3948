"""Taking the secrets that this process knows out of whatever it stores or says."""

import base64
import functools
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from .secrets import URL_PASSWORD, Span, is_secret, joined, secrets_in

SCRUBBED = "<secret removed>"
# Ordinary text holds such values too: a word or two, or a number.
COMMON = re.compile(r".{0,7}|[A-Za-z ]{,15}|[\d.,-]{,11}")
SHORTEST_IN_ERRORS = 6
HEAD = 12

_known: frozenset[str] = frozenset()
_lock = threading.Lock()


def remember(*secrets: str) -> None:
    """Scrub these for the rest of the process."""
    _add(*map(_spellings, secrets))


def notice_environment() -> frozenset[str]:
    """Remember and return the values of variables that are named like secrets, and the credentials in URLs there."""
    _add(found := _secrets_among(tuple(os.environ.items())))
    return found


def _add(*spellings: Iterable[str]) -> None:
    global _known
    with _lock:
        _known = _known.union(*spellings)


def scrubbed(value: Any) -> Any:
    """A JSON value without secrets, at any depth. Only what cannot be there by chance is taken out."""
    pattern = distinctive(_known)
    return _scrubbed(value, pattern) if pattern else value


def scrubbed_error(text: str) -> str:
    """An error without secrets. Nothing learns from it, so short ones, cut ones and look-alikes go too."""
    for span in reversed(joined([*spans_of(_in_errors(_known), text), *secrets_in(text)])):
        text = f"{text[: span.start]}{SCRUBBED}{text[span.end :]}"
    return text


def spans_of(pattern: re.Pattern[str] | None, text: str) -> list[Span]:
    return [Span(*found.span(), "secret") for found in pattern.finditer(text)] if pattern else []


@functools.lru_cache(16)
def distinctive(secrets: frozenset[str]) -> re.Pattern[str] | None:
    """Finds those of them that are not common."""
    return _any_of([re.escape(secret) for secret in _longest_first(secrets) if not COMMON.fullmatch(secret)])


@functools.lru_cache(1)
def _in_errors(secrets: frozenset[str]) -> re.Pattern[str] | None:
    rare = [secret for secret in _longest_first(secrets) if not COMMON.fullmatch(secret)]
    cut = [rf"{secret[:HEAD]}[\w-]*" for secret in rare if re.fullmatch(rf"[\w-]{{{2 * HEAD},}}", secret)]
    # A password that is the word `password` would blank the very name that an error gives.
    words = [word for word in secrets.difference(rare) if len(word) >= SHORTEST_IN_ERRORS and not _is_a_name(word)]
    return _any_of([*map(re.escape, rare), *cut, *(rf"(?<![\w-]){re.escape(word)}(?![\w-])" for word in words)])


def _is_a_name(word: str) -> bool:
    return word.isalpha() and is_secret(word, word)


def _longest_first(secrets: frozenset[str]) -> list[str]:
    return sorted(secrets, key=len, reverse=True)


def _any_of(patterns: list[str]) -> re.Pattern[str] | None:
    return re.compile("|".join(patterns)) if patterns else None


def _scrubbed(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(SCRUBBED, value)
    if isinstance(value, Mapping):
        return {_scrubbed(key, pattern): _scrubbed(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item, pattern) for item in value]
    if isinstance(value, float | None):
        return value
    if hasattr(value, "tolist"):
        return _scrubbed(value.tolist(), pattern)
    return pattern.sub(SCRUBBED, str(value)) if pattern.search(str(value)) else value  # JSON will hold its `str`.


@functools.lru_cache(1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    named = [_spellings(value) for name, value in variables if is_secret(name, value) and name != "PWD"]
    return frozenset().union(*named, *(credentials_in(value) for _, value in variables if "://" in value))


def credentials_in(text: str) -> set[str]:
    """The secrets that a text holds, in each form in which they may be quoted."""
    found = {form for span in secrets_in(text) for form in _escapes(text[span.start : span.end])}
    for url in URL_PASSWORD.finditer(text):
        pair = f"{url['user']}:{url['secret']}"  # As one, it is distinctive even where the password is not.
        found |= {pair, base64.b64encode(unquote(pair).encode(errors="replace")).decode()}
    return found


def _spellings(secret: str) -> set[str]:
    return {*_escapes(secret.strip()), *credentials_in(secret)}


def _escapes(secret: str) -> Iterator[str]:
    raw = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret))
    if not COMMON.fullmatch(secret):
        yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))
