"""Runs a grpoctl command to its end through `kill -9` and `resume`: python killer.py SEED MOST_WRITES COMMAND...

Each try is forked from this process, which has imported torch already, and kills itself just before a randomly chosen
write to the registry or sync of a file. Prints, for each try, the episodes stored before it and the resets in it.
"""

import json
import os
import random
import signal
import sqlite3
import sys
import threading
from pathlib import Path

from transformers import LlamaForCausalLM  # noqa: F401

import grpoctl.phases.training  # noqa: F401
from grpoctl.cli import app
from grpoctl.registry import files, home


def attempt(arguments, writes):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    left = [writes]

    def fatal(function):
        def counted(*args):
            left[0] -= 1
            if left[0] == 0 and writes % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            elif left[0] == 0:  # Or a moment later, which may be inside the write.
                threading.Timer(writes / 5000, os.kill, [os.getpid(), signal.SIGKILL]).start()
            return function(*args)

        return counted

    home.Home.transaction, files._sync = fatal(home.Home.transaction), fatal(files._sync)
    os.dup2(2, 1)
    os._exit(app(arguments, standalone_mode=False) or 0)


def count(query):
    if not home.home_exists():
        return 0
    with sqlite3.connect(home.home_path() / "registry.db") as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        value = db.execute(query).fetchone()[0]
    db.close()
    return value


if __name__ == "__main__":
    stream, most, tries, status = random.Random(sys.argv[1]), int(sys.argv[2]), [], -signal.SIGKILL
    while status == -signal.SIGKILL:
        Path("resets").write_text("")
        stored = count("SELECT count(*) FROM episodes")
        command = ["resume", "run1"] if count("SELECT count(*) FROM runs") else sys.argv[3:]
        status = attempt(command, stream.randint(2, most + 2 * len(tries)))
        tries.append({"stored": stored, "resets": len(Path("resets").read_text())})
    print(json.dumps(tries))
    sys.exit(status)
