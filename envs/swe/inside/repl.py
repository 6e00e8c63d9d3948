"""Reads a line of JSON that holds code, runs it, and answers with what it printed and whether it called FINAL."""

import ast
import json
import os
import queue
import random
import sys
import threading
from typing import Any

from .tools import Final, Tools

NAMES = ("read_file", "list_dir", "search", "write_file", "run_tests", "FINAL")
END = b"\0end of turn\0"
KEPT_BYTES = 1 << 18


class Output:
    """Takes over stdout and stderr, of child processes too, and keeps each turn's start and end."""

    def __init__(self) -> None:
        self._drain, self._pipe = os.pipe()
        self._turns: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._collect, daemon=True).start()

    def attach(self) -> None:
        for stream in (1, 2):
            os.dup2(self._pipe, stream)
        sys.stdout = sys.stderr = self._text = open(  # noqa: SIM115 (it lasts for the turn)
            self._pipe, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False
        )

    def take(self) -> str:
        if not self._text.closed:
            self._text.flush()
        os.write(self._pipe, END)
        return self._turns.get().decode(errors="replace")

    def _collect(self) -> None:
        kept = bytearray()
        while chunk := os.read(self._drain, 1 << 16):
            kept += chunk
            if END in kept:
                turn, _, kept = kept.partition(END)
                self._turns.put(bytes(turn[:KEPT_BYTES] + turn[KEPT_BYTES:][-KEPT_BYTES:]))
            del kept[KEPT_BYTES : -KEPT_BYTES - len(END)]


def execute(code: str, variables: dict[str, Any]) -> None:
    """As at Python's prompt, each bare expression shows its value. A string shows as it is, without quotes."""
    line = None
    try:
        for statement in ast.parse(code, "<repl>").body:
            line = statement.lineno
            if not isinstance(statement, ast.Expr):
                exec(compile(ast.Module([statement], []), "<repl>", "exec"), variables)
            elif (value := eval(compile(ast.Expression(statement.value), "<repl>", "eval"), variables)) is not None:
                print(value if isinstance(value, str) else repr(value))
    except Final:
        pass
    except BaseException as error:
        print(f"{type(error).__name__}: {error}" + (f" (line {line})" if line else ""))


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    setup = json.loads(requests.readline())
    tools, output, pid = Tools(setup), Output(), os.getpid()
    variables = {"__name__": "__main__"} | {name: getattr(tools, name) for name in NAMES}
    sys.path[:0] = map(os.path.abspath, setup["request"]["roots"])
    random.seed(0)
    answers.write("ready\n")
    answers.flush()
    for line in requests:
        output.attach()
        execute(json.loads(line), variables)
        if os.getpid() != pid:  # The code forked, and only one of the two may answer.
            os._exit(0)
        answers.write(json.dumps([output.take(), tools.finished]) + "\n")
        answers.flush()
