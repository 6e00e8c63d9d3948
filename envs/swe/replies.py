"""Finding the code in a reply."""

import re
import textwrap

# Triple-quoted strings are matched only to step over them: a fence inside one is part of the code.
_MARK = re.compile(r"""(?s:'''.*?'''|\"\"\".*?\"\"\")|(?<!`)`{3,}+[ \t]*+(?P<language>[\w+-]*+)[ \t\r]*+$""", re.M)
_PYTHON = ("", "python", "python3", "py", "repl")


def code_blocks(reply: str) -> list[str]:
    """The fenced Python blocks, of which the last may be unclosed, or else the whole reply."""
    fences = [mark for mark in _MARK.finditer(reply) if mark["language"] is not None]
    ends = [*(fence.start() for fence in fences[1::2]), len(reply)]
    pairs = zip(fences[::2], ends, strict=False)
    blocks = [reply[fence.end() : end] for fence, end in pairs if fence["language"].lower() in _PYTHON]
    return [_dedent(block).strip() for block in (blocks if fences else [reply]) if block.strip()]


def _dedent(block: str) -> str:
    """`textwrap.dedent` also empties lines of spaces inside strings, so it is kept for code that needs it."""
    return textwrap.dedent(block) if block.lstrip("\r\n")[0] in " \t" else block
