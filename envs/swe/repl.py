"""The policy's REPL, from the host's side."""

import re
from collections.abc import Sequence

from grpoctl import Sandbox

from .programs import NotStarted, Program, command
from .testing import RUNNER, request

_ACCIDENTS = [
    (re.compile(r"(?<= at )0x[0-9a-f]+"), "0x..."),
    (re.compile(r"(?<= id=')\d+"), "..."),
    (re.compile(r"/pytest-of-[^/\s]+/pytest-\d+"), "/pytest"),
    (re.compile(r"(?<=/tmp)[a-z0-9_]{8}\b"), "..."),
]


class Repl:
    """`tests` are the files that `run_tests()` runs, and it says nothing of the `ignored` tests."""

    def __init__(self, sandbox: Sandbox, roots: Sequence[str], tests: Sequence[str], ignored: Sequence[str]) -> None:
        setup = {"runner": command(sandbox, *RUNNER), "request": request(roots, tests), "ignored": ignored}
        self._program = Program(sandbox, ("tools", "repl"), setup)
        self._workdir = sandbox.workdir
        self._used = False

    def run(self, code: str, timeout: float) -> tuple[str, bool]:
        """What the code printed, and whether it called FINAL."""
        try:
            answer = self._program.ask(code, timeout)
        except NotStarted:
            if not self._used:
                raise
            return "The REPL no longer starts.", False  # It started before, so the policy has broken its sandbox.
        self._used = True
        match answer:
            case [str(output), bool(finished)]:
                return steady(output.replace(f"{self._workdir}/", "").replace(self._workdir, ".")), finished
        self._program.kill()
        return f"The REPL died or took over {timeout:g} s. Its variables are lost; the files are kept.", False


def steady(text: str) -> str:
    """The text without addresses and temporary names, which would differ between two plays of the same replies."""
    for pattern, replacement in _ACCIDENTS:
        text = pattern.sub(replacement, text)
    return text.encode(errors="replace").decode()


def capped(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    return f"{text[: size - size // 4]}\n[... cut ...]\n{text[len(text) - size // 4 :]}"
