"""Reading text in the encodings that editors and spreadsheets save."""

import math
import re
import warnings

from ..core.errors import UsageError

MAX_ROW = 32_000_000
"""Characters in one row. R2E-Gym's rows, which hold whole files, reach millions."""

PROMPT_COLUMNS = ("prompt", "instruction", "question", "problem", "messages", "conversations", "text", "input")

LINE_BREAK = r"\\n(?!(?:e(?![.:)])|eq|eg|u|i|ot|otin|abla|mid|[lg]eq|less|gtr|exists|subseteq|ewline)(?![A-Za-z]))"
"""A typed `\\n` that begins no command of LaTeX, such as `\\neq`."""

# By preference. The library's own first choice for UTF-8 with a few accents is often Windows-1252.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}


def decode(raw: bytes, name: str) -> str:
    """The text, with every line ending as `\\n`. Split it on that alone: `splitlines` also breaks at U+2028."""
    from charset_normalizer import from_bytes

    matches = from_bytes(raw, cp_isolation=[*_ENCODINGS], threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _rank(str(match), match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise UsageError(f"{name} has NUL or other bytes that are not text. Remove them, and save it as UTF-8.")
    if match.encoding == "cp1252" and (sample := re.search(r"\w{0,20}[^\0-\x7f].{0,20}", text)):
        warnings.warn(
            f"{name} is not UTF-8, so it was read as Windows-1252. If {sample[0]!r} is garbled, save it as UTF-8.",
            stacklevel=1,
        )
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("^\ufeff+", "", text, flags=re.MULTILINE).rstrip("\x1a")  # Joined files keep each one's mark.
    fenced = re.fullmatch(r"```\w*(\n.*)\n```\s*", text, re.DOTALL)  # Pasted from a chat.
    return fenced[1] if fenced else text


def _rank(text: str, encoding: str) -> tuple[bool, int]:
    """UTF-16 without a mark is also valid UTF-8, of which half is NUL."""
    return text.count("\0") > len(text) / 4, _ENCODINGS[encoding]


def check_size(size: int, source: str) -> None:
    if size > MAX_ROW:
        raise UsageError(f"{source}: this row has over {MAX_ROW:,} characters, which is the limit. Shorten or drop it.")
