"""Reading text in the encodings that editors and spreadsheets save."""

import codecs
import re
import warnings

from ..core.errors import UsageError

MAX_ROW = 32_000_000
"""Characters in one row. R2E-Gym's rows, which hold whole files, reach millions."""

PROMPT_COLUMNS = ("prompt", "text", "question", "messages")

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def decode(raw: bytes, name: str) -> str:
    """The text, with every line ending as `\\n`. Split it on that alone: `splitlines` also breaks at U+2028."""
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{name}:{line}: this line is not valid {encoding.upper()}. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"{name}:{line}: a NUL byte, so this is not text. Remove it, or save the data as JSONL or CSV."
        )
    if encoding == "windows-1252":
        warnings.warn(f"{name} is not UTF-8, so it was read as Windows-1252.", stacklevel=1)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("^\ufeff+", "", text, flags=re.MULTILINE).rstrip("\x1a")  # Joined files keep each one's mark.
    fenced = re.fullmatch(r"```\w*(\n.*)\n```\s*", text, re.DOTALL)  # Pasted from a chat.
    return fenced[1] if fenced else text


def check_size(size: int, source: str) -> None:
    if size > MAX_ROW:
        raise UsageError(f"{source}: this row has over {MAX_ROW:,} characters, which is the limit. Shorten or drop it.")


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    even, odd = raw[:400:2].count(0), raw[1:400:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 2:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Where some bytes do form UTF-8, the rest is damage, and Windows-1252 would silently garble the good part.
    return "windows-1252" if not raw.isascii() and raw.decode("utf-8", "ignore").isascii() else "utf-8"
