"""`check` on every generator of reasoning-gym, at its default settings, in one process.

    python benchmarks/reasoning_gym_check.py [--size 60] [--levels 0] [GENERATOR ...]

Beside the verdict it gives the share of tasks that another task's solution also solves, which is high where a grader
is lax or there are few answers, and the share of the items that are different questions.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpoctl.envs.reasoning import ReasoningGym, library, review, tasks

import grpoctl
from grpoctl.core.task import SPLITS
from grpoctl.inputs.code.plugins import instantiate


def examine(context: grpoctl.Context, arguments: dict[str, Any]) -> tuple[str, str]:
    try:
        result = grpoctl.check(env="reasoning-gym", env_arg=arguments, tasks=3)
    except grpoctl.UsageError as error:
        return "refused", str(error)
    env = instantiate(ReasoningGym, arguments, context)
    made = [task for split in SPLITS for task in env.tasks(split)]
    solved = []
    for task, other in pairwise(made[:21]):
        env.reset(task)
        solved.append(env.step(grpoctl.Message("assistant", other.data["answer"])).success)
    figures = (
        f"another's solution {sum(solved) / len(solved):.0%}, different {len(made) / arguments['size']:.0%}, "
        f"median prompt {result['prompt_tokens']['p50']} tokens"
    )
    return "passed" if result["passed"] else "failed", " ".join([figures, *result["problems"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generators", nargs="*")
    parser.add_argument("--size", type=int, default=60)
    parser.add_argument("--levels", default="")
    options = parser.parse_args()
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", GRPOCTL_HOME=folder):
        context = grpoctl.Context("benchmark", Path(folder) / "cache")

        def shared(_: grpoctl.Context, confined: bool) -> library.Library:
            return library.library(context, confined)  # Each check would import the library anew.

        with patch.object(tasks, "library", shared), patch("grpoctl.envs.reasoning.env.library", shared):
            for name in options.generators or sorted(tasks.catalogue(context)):
                with warnings.catch_warnings(record=True):
                    verdict, said = examine(context, {"task": name, "size": options.size, "levels": options.levels})
                verdicts[verdict] += 1
                print(f"{name:28}{verdict:9}{'sandbox' * review.needs_sandbox(name):9}{said}", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
