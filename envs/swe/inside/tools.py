"""The functions that the policy finds in its REPL."""

import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

LISTED_FAILURES = 5
LISTED_MATCHES = 50


class Final(BaseException):
    """Ends the turn's code. Not an `Exception`, so that `except Exception` lets it by."""


class Tools:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.finished = False
        self._setup = setup
        self._home = Path.cwd()

    def read_file(self, path: str) -> str:
        return Path(path).read_bytes().decode(errors="replace")

    def list_dir(self, path: str = ".") -> list[str]:
        return sorted(entry.name + "/" * entry.is_dir() for entry in Path(path).iterdir())

    def search(self, pattern: str, path: str = ".") -> str:
        try:
            regex = re.compile(pattern)
        except re.error:
            regex = re.compile(re.escape(pattern))
        files = [Path(path)] if Path(path).is_file() else sorted(filter(Path.is_file, Path(path).rglob("*")))
        matches = [
            f"{file}:{number}: {line.strip()[:200]}"
            for file in files
            for number, line in enumerate(self.read_file(str(file)).split("\n"), 1)
            if regex.search(line) and "\0" not in line
        ]
        more = [f"... and {len(matches) - LISTED_MATCHES} more"] if len(matches) > LISTED_MATCHES else []
        return "\n".join(matches[:LISTED_MATCHES] + more) or "No match."

    def write_file(self, path: str, content: str) -> None:
        data = content.encode()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)
        # The next `import` must see the new text.
        importlib.invalidate_caches()
        files = {name: str(getattr(module, "__file__", "")) for name, module in [*sys.modules.items()]}
        ours = {name.partition(".")[0] for name, file in files.items() if file.startswith(f"{self._home}{os.sep}")}
        for name in files:
            if name.partition(".")[0] in ours:
                del sys.modules[name]

    def run_tests(self, test_path: str | None = None) -> str:
        """The report holds the word "failed" unless every test passed."""
        import subprocess  # Slow to import, and most turns do without it.

        request = self._setup["request"] | ({"arguments": [str(test_path)]} if test_path else {})
        done = subprocess.run(self._setup["runner"], input=json.dumps(request).encode(), stdout=-1, cwd=self._home)
        try:
            result = json.loads(done.stdout)[1]
        except (ValueError, TypeError):
            return "The test run failed: its process ended early."
        failed = [f"FAILED {test} - {why}" for test, why in result["failed"].items() if self._counts(test)]
        if not (failed or result["passed"]):
            return f"pytest failed to run any test. {result['complaint']}".strip()
        summary = f"{len(failed)} failed, " * bool(failed) + f"{len(result['passed'])} passed"
        return "\n".join([*failed[:LISTED_FAILURES], summary])

    def FINAL(self, *_: object) -> None:
        self.finished = True
        raise Final

    def _counts(self, test: str) -> bool:
        """False for a test of the project that does not pass on the original either."""
        return test not in self._setup["ignored"]
