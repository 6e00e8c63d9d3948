"""The shell command of an MCP server: the files that it names, and running it so that it cannot outlive us."""

import hashlib
import os
import re
import shlex
from pathlib import Path

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
# `cat` ends when our end of the pipe closes, even on kill -9. The server then has a second to leave by itself.
# Its process group, which the SDK made and whose id is $$, goes after that second, or as soon as the server does.
WATCHED = """
{ trap '' TERM; cat; exec >&-; sleep 1; kill -s KILL -- -$$; } | { sh -c "$1"; kill -s KILL -- -$$; }
"""

_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")


def is_url(spec: str) -> bool:
    return spec.startswith(("http://", "https://"))


def watched(command: str) -> list[str]:
    return ["sh", "-c", WATCHED, "sh", command]


def from_anywhere(spec: str) -> str:
    """The command with its relative paths made absolute. A bare word, such as `stdio`, is not taken for a path."""

    def absolute(word: re.Match[str]) -> str:
        path = word[0].strip("'\"")
        relative = re.search(r"[./]", path) and not path.startswith("/") and os.path.exists(path)  # noqa: PTH110
        return shlex.quote(str(Path(path).absolute())) if relative else word[0]

    return spec if is_url(spec) else _WORD.sub(absolute, spec)


def script_hashes(spec: str, folder: str = "") -> list[str]:
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in scripts(spec, folder)]


def scripts(spec: str, folder: str = "") -> list[Path]:
    """The scripts that the command names. Its other files may be data, which the server changes."""
    words = [word.strip("'\";") for word in ([] if is_url(spec) else _WORD.findall(spec))]
    named = [word for place, word in enumerate(words) if word.endswith(SCRIPTS) or (not place and word[:2] == "./")]
    paths = [Path(folder, os.path.expanduser(word)) for word in named]  # noqa: PTH111
    return [path for path in paths if path.is_file()]
