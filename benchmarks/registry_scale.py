"""How the commands grow with the registry, and the registry's share of a run's time. Exits with 1 if a bound is missed.

python benchmarks/registry_scale.py            reading, growth and memory
python benchmarks/registry_scale.py share      of `grpoctl demo`, or of the command that follows
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import grpoctl.registry
from grpoctl.cli import app
from grpoctl.registry.home import open_home

SMALL, GROUP, STEP = 1_000, 8, 1_000
TESTS = Path(__file__).parents[1] / "tests"
CODE = """
from grpoctl import Env, Message, Step, Task

class Echo(Env):
    defaults = {"rollout.max_new_tokens": 16, "eval.val_tasks": 2, "eval.test_tasks": 2}

    def tasks(self, split):
        return [Task(f"{split}{n}", seed=n) for n in range(1000)]

    def reset(self, task):
        return [Message("user", f"Task {task.seed}. " + "Say something. " * 10)]

    def step(self, reply):
        reward = sum(map(ord, reply.content)) % 10 / 9
        return Step(reward=reward, done=True, parts={"sum": reward}, success=reward > 0.5)
"""
# The peak in `getrusage` would include that of the parent.
MEASURED = """
import atexit, grpoctl.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
grpoctl.cli.main()
"""
READS = [
    ["runs"],
    *(["show", run, *more] for run in ("collected", "trained") for more in ([], ["--best"], ["--errors"])),
]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run(home, *arguments):
    """A command in a new process."""
    began, command = os.times(), [sys.executable, "-c", MEASURED, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"GRPOCTL_HOME": str(home)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, _, user, system, elapsed = (now - then for now, then in zip(os.times(), began, strict=True))
    return Cost(elapsed, user + system, int(done.stdout.rpartition("VmHWM:")[2].split()[0]) / 1024)


def least(measure, *commands, repeats=3):
    """They take turns, so that a busy spell hits all alike."""
    rounds = [[getattr(run(*command), measure) for command in commands] for _ in range(repeats)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def make_seed_home():
    """Real runs of a tiny model, whose rows the other homes multiply."""
    Path("echo.py").write_text(CODE)
    making = "import pathlib, sys, tiny; tiny.make_model(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", making, Path.cwd()], cwd=TESTS, check=True, capture_output=True)
    run("seed", "train", "--env", "echo.py:Echo", "--model", "llama", "--steps", 1, "--name", "trained")
    for name in ("collected", "rival"):
        run("seed", "collect", "--env", "echo.py:Echo", "--policy", "noop", "--seeds", "0", "--name", name)


def make_home(path, step=STEP, tasks=sys.maxsize, **sizes):
    """A copy of the seed home in which each named run has that many `train` episodes. `other` is one more run."""
    subprocess.run(["cp", "-r", "seed", path], check=True)
    with open_home(path=Path(path).resolve()) as home:
        home.db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000")
        home.db.executescript(
            """CREATE TEMP TABLE pattern AS SELECT * FROM episode_records WHERE run = 'trained' LIMIT 1;
            INSERT INTO run_records SELECT NULL, 'other', kind, status, env, model, parent, parent_step, owner,
                created_at, settings, provenance, result, error FROM run_records WHERE name = 'collected'"""
        )
        for name, episodes in sizes.items():
            with home.transaction() as db:
                fill(db, name, episodes, step if name == "trained" else 0, tasks)
        home.db.execute("PRAGMA journal_mode = WAL")
    return path


def fill(db, name, episodes, step, tasks):
    values = {"run": name, "episodes": episodes, "group": GROUP, "step": step, "tasks": tasks}
    numbers = "WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :episodes)"
    statements = [
        "DELETE FROM episode_records WHERE run = :run AND split = 'train'",
        f"""{numbers} INSERT INTO task_records (run, split, task_id, data, seed)
            SELECT :run, 'train', printf('t%07d', n / :group), '{{}}', n FROM numbers
            WHERE n % :group = 0 AND n / :group < :tasks""",
        f"""{numbers} INSERT INTO episode_records SELECT NULL, :run, iif(:step, 1 + n / :step, 0), 'train',
            printf('t%07d', n / :group % :tasks), n % :group, iif(:step, n % :step, n) / :group, 1,
            abs(random() % 10) / 9.0, random() > 0, 'finished', parts, error, info, as_played, seconds, teacher,
            prompt_messages, restarts, messages, turns, advantage FROM numbers CROSS JOIN pattern""",
        f"""{numbers} INSERT OR IGNORE INTO metric_records SELECT :run, 1 + n / :step, name, value
            FROM numbers CROSS JOIN (SELECT * FROM metrics WHERE run = :run AND step = 1) WHERE n % :step = 0""",
    ]
    for statement in statements:
        db.execute(statement, values)


def row(what, small, large, bound, unit="s"):
    held = large / small <= bound
    cells = [what, f"{small:.2f} {unit}", f"{large:.2f} {unit}", f"{large / small:.2f}", f"{bound:g}"]
    print(f"| {' | '.join(cells)} |{'' if held else ' MISSED'}", flush=True)
    return held


def heading(what, small, large):
    print(f"\n| {what} | {small:,} | {large:,} | ratio | bound |\n|---|---|---|---|---|")


def reading(episodes):
    for name in ("collected", "trained"):
        heading(f"episodes in `{name}`", SMALL, episodes)
        small, large = make_home(f"small-{name}", **{name: SMALL}), make_home(f"large-{name}", **{name: episodes})
        for command in READS:
            if name in command or not command[2:]:  # Another run is shown too, without filters.
                yield row(f"`{' '.join(command)}`", *least("seconds", [small, *command], [large, *command]), 2)
        subprocess.run(["rm", "-r", large], check=True)


def work(home):
    collect = ["collect", "--env", "echo.py:Echo", "--policy", "noop", "--num-generations"]
    export = ["export", "trained", "--out", "exported", "--force"]
    return {"compare": [home, "compare", "collected", "rival"], "export": [home, *export], "collect": [home, *collect]}


def crowding(episodes):
    heading("episodes in other runs", 0, episodes)
    own = dict.fromkeys(("collected", "rival", "trained"), SMALL)
    homes = work(make_home("alone", **own)), work(make_home("crowded", **own, other=episodes))
    for name in ("compare", "export", "collect"):
        commands = ([*home[name], *([1] if name == "collect" else [])] for home in homes)
        yield row(f"`{name}` of {SMALL:,}", *least("cpu_seconds", *commands, repeats=2), 2, "CPU s")


def growth(episodes):
    """Up to a fiftieth of `episodes`, since `collect` really plays them. It plays the same 1,000 tasks each time."""
    sizes = [max(episodes // 500 // SMALL, 1) * SMALL * factor for factor in (1, 10)]
    heading("episodes in its own runs", *sizes)
    homes = [work(make_home(f"own-{n}", **dict.fromkeys(("collected", "rival", "trained"), n))) for n in sizes]
    for name in ("compare", "export"):
        yield row(f"`{name}`", *least("cpu_seconds", *(home[name] for home in homes), repeats=1), 10, "CPU s")
    small, large = (run(*home["collect"], n // SMALL, "--name", "new") for home, n in zip(homes, sizes, strict=True))
    yield row("`collect`", small.cpu_seconds, large.cpu_seconds, 10, "CPU s")
    yield row("`collect`, memory", small.megabytes, large.megabytes, 1.1, "MB")
    for home in homes:
        with open_home(path=Path(home["collect"][0]).resolve()) as opened:
            opened.db.execute("UPDATE run_records SET status = 'interrupted' WHERE name = 'new'")
    small, large = (run(home["collect"][0], "resume", "new") for home in homes)
    yield row("`resume` of that, memory", small.megabytes, large.megabytes, 1.1, "MB")


def share(command):
    """Looks every 2 ms at whether the main thread, which does all the storing, is inside the registry's code."""
    room, thread, seconds = str(Path(grpoctl.registry.__file__).parent), threading.get_ident(), [0.0, 0.0]
    ended = threading.Event()

    def watch():
        last = time.perf_counter()
        while not ended.wait(0.002):
            frame = sys._current_frames()[thread]
            while frame and not frame.f_code.co_filename.startswith(room):
                frame = frame.f_back
            seconds[frame is not None] += (now := time.perf_counter()) - last
            last = now

    threading.Thread(target=watch, daemon=True).start()
    status = app(command, standalone_mode=False)
    ended.set()
    print(json.dumps({"seconds": sum(seconds), "registry_seconds": seconds[1], "share": seconds[1] / sum(seconds)}))
    return not status and seconds[1] < 0.02 * sum(seconds)


PARTS = {"reading": reading, "crowding": crowding, "growth": growth}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=1_000_000)
    parser.add_argument("part", nargs="?", choices=[*PARTS, "share"], help="by default all but `share`")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "share":
            os.environ["GRPOCTL_HOME"] = folder
            return share(options.command or ["demo"])
        with chdir(folder):
            make_seed_home()
            parts = [PARTS[options.part]] if options.part else PARTS.values()
            return all([held for part in parts for held in part(options.episodes)])  # noqa: C419


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
