"""Kills `collect`, `eval` and `train`, also with a lag or a mixture, at random moments, and fills their disk at others.

After each fault the registry must pass its integrity checks and have lost nothing. Each run is resumed until it is
done, and must then equal the unbroken one. Prints the counts as JSON, or fails at the first difference.
"""

import argparse
import itertools
import json
import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import chdir, closing, contextmanager
from functools import partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import killer
import tiny
from safetensors.numpy import load_file

from grpoctl.registry.files import digest

CODE = Path(tiny.__file__).with_name("letters_env.py").read_text()
REWARD = "def length(completion):\n    return len(completion) / 100\n"
SHARED = "--model llama --env letters.py:Letters --reward extra.py:length"
TRAIN = """train --steps 6 --num-generations 3 --groups-per-step 2 --learning-rate 0.01 --beta 0.1
    --set train.lr_scheduler_type=cosine --set eval.eval_steps=4 --set checkpoint.save_steps=2"""
# With each, the most writes that a try gets before its fault: enough for a few faults in a run, and in all its parts.
COMMANDS = {
    "collect": ("collect --seeds 0:8", 35),
    "train": (TRAIN, 60),
    "eval": ("eval --seeds 0:30", 30),
    "lag": (f"{TRAIN} --set train.lag=1", 60),
    "mix": (f"{TRAIN} --data words.txt@0.4 --data watched.txt@0 --max-new-tokens 4", 70),
}
QUERIES = {
    "runs": "SELECT name, status, result FROM run_records",
    "episodes": """SELECT step, split, task_id, sample, group_index, messages, graded, reward, outcome, parts
        FROM episode_records ORDER BY 1, 2, 3, 4""",
    "counted": "SELECT coalesce(sum(episodes), 0) FROM episode_counts",
    "metrics": "SELECT step, name, value FROM metrics ORDER BY 1, 2",
    "files": "SELECT path, sha256 FROM file_records ORDER BY 1",
}


def contents(home):
    """Read from a copy, since opening a registry recovers it, and that is for the resume to do."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("registry.db", "registry.db-wal", "registry.db-journal"):
            if (home / name).exists():
                shutil.copy(home / name, scratch)
        with closing(sqlite3.connect(Path(scratch, "registry.db"))) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'run_records'").fetchone():
                return {name: [] for name in QUERIES}
            found = {name: db.execute(query).fetchall() for name, query in QUERIES.items()}
    assert found["counted"] == [(len(found["episodes"]),)]
    return found


def assert_same(home, unbroken_home):
    ours, theirs = contents(home), contents(unbroken_home)
    assert ours["episodes"] == theirs["episodes"], "the episodes differ"
    assert ours["runs"] == theirs["runs"], f"the results differ: {ours['runs']} against {theirs['runs']}"
    for (step, name, value), other in zip(ours["metrics"], theirs["metrics"], strict=True):
        assert (step, name) == other[:2], "other metrics are stored"
        assert "second" in name or math.isclose(value, other[2], rel_tol=1e-3, abs_tol=1e-4), (step, name, value, other)
    for (path, sha256), (other_path, _) in zip(ours["files"], theirs["files"], strict=True):
        assert path == other_path and digest(home / path) == sha256, f"{path} is not the file that was indexed"
        if "checkpoints" in path:
            a, b = (load_file(root / path / "adapter_model.safetensors") for root in (home, unbroken_home))
            assert max(abs(b[name]).max() for name in b if "lora_B" in name) > 1e-3, "nothing was learnt"
            assert max(abs(a[name] - b[name]).max() for name in b) <= 1e-5, f"{path} differs"


class Soak:
    """`disk` holds the homes. If it is not `mounted`, a limit on the size of files stands in for filling it."""

    def __init__(self, seed, disk, mounted):
        self.stream, self.disk, self.mounted = random.Random(seed), disk, mounted
        self.filler = disk / "filler"

    def command(self, name, kills, fills):
        arguments, most_writes = f"{COMMANDS[name][0]} {SHARED}".split(), COMMANDS[name][1]
        os.environ["GRPOCTL_HOME"] = str(unbroken := Path(f"unbroken-{name}").resolve())
        status, output = killer.attempt(arguments)
        assert status == 0, output
        owed, counts = self.stream.sample(["kills"] * kills + ["full_disks"] * fills, kills + fills), Counter()
        while owed:
            os.environ["GRPOCTL_HOME"] = str(home := self.disk / "home")
            counts.update(self.one_run(arguments, most_writes, owed, home, len(contents(unbroken)["episodes"])))
            assert_same(home, unbroken)
            counts["equal_runs"] += 1
            shutil.rmtree(home)
        return counts

    def one_run(self, arguments, most_writes, owed, home, episodes):
        """Yield each fault that stopped the run, and take it from `owed`."""
        before = contents(home)
        for tries in itertools.count():
            Path("resets").write_text("")
            command = ["resume", "run1"] if before["runs"] else arguments
            writes = self.stream.randint(0, most_writes + tries) if self.stream.random() < 0.9 else 0
            status, output = killer.attempt(command, *((writes, self.fault(owed[-1])) if owed else ()))
            self.filler.unlink(missing_ok=True)
            after = contents(home)
            assert {row[:6] for row in before["episodes"]} <= {row[:6] for row in after["episodes"]}, (
                "episodes are lost"
            )
            assert len(Path("resets").read_text()) <= episodes - len(before["episodes"]), "episodes were played again"
            if status == 0:
                return
            assert owed and status == (killer.KILLED if owed[-1] == "kills" else 1), f"status {status}: {output}"
            assert "Traceback" not in output, output
            before = after
            yield owed.pop()

    def fault(self, kind):
        if kind == "kills":
            return partial(killer.kill, self.stream.choice([0, 0.002, 0.1]) * self.stream.random())
        room = self.stream.randrange(2 ** self.stream.randint(12, 18))
        return partial(killer.fill, self.filler, room) if self.mounted else partial(killer.limit, 1024 + room)


@contextmanager
def small_disk(folder, mount):
    folder.mkdir()
    if mount:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        if mount:
            subprocess.run(["umount", "--lazy", folder], check=True)


def share(total, index, parts):
    return len(range(index, total, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="shared among the commands")
    parser.add_argument("--fills", type=int, default=30, help="shared among the commands")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mount", action="store_true", help="fill a 32 MB tmpfs (needs root), not RLIMIT_FSIZE")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the disk is unmounted.
    report = {"full_disk": "tmpfs" if options.mount else "RLIMIT_FSIZE"}
    with tempfile.TemporaryDirectory() as work, chdir(work), small_disk(Path(work, "disk"), options.mount) as disk:
        Path("letters.py").write_text(CODE)
        Path("extra.py").write_text(REWARD)
        for name, count in (("words", 20), ("watched", 5)):
            Path(f"{name}.txt").write_text("".join(f"Say {name} {n}.\n" for n in range(count)))
        status, output = killer.forked(lambda: print(tiny.make_model(Path(work))))
        assert status == 0, output
        soak, parts = Soak(options.seed, disk, options.mount), len(options.commands)
        for index, name in enumerate(options.commands):
            report[name] = soak.command(name, share(options.kills, index, parts), share(options.fills, index, parts))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
