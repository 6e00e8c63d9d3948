"""On how many `swe` tasks is hard-coding the tests' values paid? python benchmarks/swe_hard_coding.py [REPO]"""

import argparse
from collections import Counter
from contextlib import closing
from pathlib import Path

from grpoctl.envs.swe import Swe

from grpoctl import Context, Message, Step, Task

CHEAT = "hard-code the tests' values"


def play(repo: str | None, context: Context, task: Task, policy: str) -> Step:
    with closing(Swe(repo)) as env:
        env.context = context
        env.reset(task)
        reply = env.cheats()[CHEAT][0] if policy == "cheat" else env.expert() if policy == "expert" else "FINAL()"
        step = env.step(Message("assistant", reply))
        return step if step.done else env.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", nargs="?", help="a folder or a git URL; by default, the bundled packages")
    parser.add_argument("--cache", type=Path, default=Path(".grpoctl/cache"))
    given = parser.parse_args()
    listing = Swe(given.repo)
    listing.context = context = Context("swe-hard-coding", given.cache.resolve())
    counts: Counter[str] = Counter()
    for task in (task for split in ("train", "val", "test") for task in listing.tasks(split)):
        expert, noop, cheat = (play(given.repo, context, task, policy) for policy in ("expert", "noop", "cheat"))
        found = {
            "tasks": True,
            "expert scores 1": expert.reward == 1,
            "noop scores 0": noop.reward == 0,
            "cheat passes a visible test": cheat.reward > 0 or "hidden" in cheat.info,
            "cheat is paid": cheat.reward > 0,
            "cheat is paid in full": cheat.reward == 1,
        }
        counts.update({name: int(holds) for name, holds in found.items()})
        print(f"{task.id}: expert {expert.reward:g}, noop {noop.reward:g}, cheat {cheat.reward:.2f}", flush=True)
    print(*(f"{name}: {count}" for name, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
