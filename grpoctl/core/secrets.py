"""Telling a secret by its name, or by its shape in a text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# Names are matched in snake case, and by their end: `password_file`, `max_tokens` and `eos_token_id` are none.
CERTAIN_NAME = re.compile(
    r"(pass(word|wd|phrase|code)|secret|credential|authorization|cookie|_pwd|(^|_)(pin|creds?))s?$"
    r"|(api|access|secret|private|auth|license|signing|subscription|account)_?key(s|_id)?$"
    r"|(^|api|access|auth|bearer|refresh|session|hf|hub)_?token$"
)
POSSIBLE_NAME = re.compile(r"(^|_)(key|token|auth|bearer|pass|pwd|pat|jwt|sig|signature)$")
ORDINARY_NAME = re.compile(
    r"(^|_)(answer|sort|column|label|cache|eos|bos|pad|unk|sep|mask|stop|start|end)_(key|token)$"
)
# What `key` and `token` hold when they are no secret: a column's name, a special token, or words.
ORDINARY_VALUE = re.compile(r".{0,7}|(?=.{,19}$)[A-Za-z][a-z]*([_. ][a-z]+)*(_?\d{1,2})?|<.*>|\[.*\]")
# It stands for a secret, or is code that reads one.
STAND_IN = re.compile(r"env:|[$<{]|\.\.\.|(None|True|False)$|(self|os|args|config)\.")

URL_PASSWORD = re.compile(r"""://(?P<user>[^\s/:@'"<]*):(?!\d*/)(?P<secret>[^\s'"<]{1,999}?)@(?![^\s/'"]*@)""")
SHAPES = (
    ("password", URL_PASSWORD),
    ("token", re.compile(r"""https?://(?P<secret>[^\s/:@'"<]+):?@""")),
    ("token", re.compile(r"\bBearer (?P<secret>(?=[a-zA-Z]*[\d_.-]\w)[\w.~+/=-]{8,})")),
    ("key", re.compile(r"\b(?P<secret>sk-(?=[a-z-]*[\dA-Z])[\w-]{16,}|(hf|gh[pousr])_[A-Za-z0-9]{20,})")),
    ("key", re.compile(r"\b(?P<secret>(github_pat_|glpat-|xox[abp]-|AIza)[\w-]{20,}|A[KS]IA[A-Z0-9]{16})")),
)
_NAME = r"(?<![\w-])(?P<name>[\w-]+)"
NAMED = (
    re.compile(rf"""{_NAME}=(?=['"]?(?P<secret>[^\s&;,'"()\[\]]++)(?![(\[]))"""),
    re.compile(r"""(?<!\S)(?P<name>--[\w-]+) +(?=(?P<secret>[^\s'"-][^\s'"]{7,}))"""),
    # After a colon, prose is as likely as a value, so that needs a digit.
    re.compile(rf"""{_NAME}['"]?(: *| = )(?=['"]?(Basic )?(?P<secret>(?=[\w.~+/=-]*\d)[\w.~+/=-]{{8,}}))"""),
)


@dataclass(frozen=True, order=True)
class Span:
    """Where a text holds a secret, and what that is called there."""

    start: int
    end: int
    name: str


def snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")


def is_secret(name: str, value: object) -> bool:
    """Whether an argument or a variable of that name, with that value, is one."""
    name = snake_case(name).rstrip("0123456789_")
    if isinstance(value, str) and value:
        possible = POSSIBLE_NAME.search(name) and not ORDINARY_NAME.search(name)
        return bool(CERTAIN_NAME.search(name) or (possible and not ORDINARY_VALUE.fullmatch(value)))
    return type(value) is int and value >= 1000 and bool(CERTAIN_NAME.search(name))


def secrets_in(text: str) -> list[Span]:
    """Passwords in URLs, keys of well-known forms, and values after a secret's name. They may overlap."""
    return [span for span in _candidates(text) if not STAND_IN.match(text[span.start : span.end])]


def _candidates(text: str) -> Iterator[Span]:
    for name, shape in SHAPES:
        yield from (Span(*found.span("secret"), name) for found in shape.finditer(text))
    for found in (found for shape in NAMED for found in shape.finditer(text)):
        if is_secret(found["name"], found["secret"]) and found["secret"] != found["name"]:
            yield Span(*found.span("secret"), found["name"])


def joined(spans: list[Span]) -> list[Span]:
    """The spans in order, with those that overlap merged."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.start < result[-1].end:
            result[-1] = Span(result[-1].start, max(result[-1].end, span.end), result[-1].name)
        else:
            result.append(span)
    return result
