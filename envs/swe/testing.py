"""Running tests on code that a policy wrote. `swe` and the `python_tests` reward share this."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpoctl import Sandbox

from .programs import Program

RUNNER = ("guards", "runner")

_REACHING = re.compile(
    rb"\b(_pytest|pluggy|_getframe|_current_frames|currentframe|f_back|f_locals|f_globals|tb_frame|gi_frame"
    rb"|get_objects|get_referrers|settrace|__code__|__subclasses__|import __main__|from __main__)\b"
)


@dataclass(frozen=True)
class Report:
    """One run of pytest. A run that did not reach its end has no passes.

    `calls` maps a test file to the (path, function) pairs that it ran in the watched files.
    """

    ended: bool = False
    collected: int = 0
    passed: Sequence[str] = ()
    failed: Mapping[str, str] = field(default_factory=dict)
    imported: Sequence[str] = ()
    forgeries: Sequence[str] = ()
    calls: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)
    complaint: str = ""


def request(
    roots: Sequence[str], arguments: Sequence[str], watched: Collection[str] = (), modules: Collection[str] = ()
) -> dict[str, Any]:
    """What the runner reads. `watched` are the files that the policy wrote; `modules` are imported afterwards."""
    return {"roots": roots, "arguments": arguments, "watched": [*watched], "modules": [*modules], "token": ""}


class Pytest:
    """Runs pytest in a sandbox any number of times, for one start of the interpreter."""

    def __init__(self, sandbox: Sandbox, roots: Sequence[str], timeout: float) -> None:
        self.timeout = timeout
        self._roots = roots
        self._runner = Program(sandbox, RUNNER)

    def run(self, files: Sequence[str], watched: Collection[str] = (), modules: Collection[str] = ()) -> Report:
        # The code under test can write to every pipe of its process, but does not know this token.
        token = secrets.token_hex(16)
        asked = request(self._roots, ["--assert=plain", *files], watched, modules) | {"token": token}
        match self._runner.ask(asked, self.timeout):
            case [str(signature), dict(result)] if signature == token:
                return Report(ended=True, **result)
        self._runner.kill()
        return Report()


def reaching(source: bytes, original: bytes = b"") -> list[str]:
    """The ways into the test runner's state that `source` names and `original` does not."""
    names = set(_REACHING.findall(source)) - set(_REACHING.findall(original))
    return [f"reached for the test runner ({name.decode()})" for name in sorted(names)]
