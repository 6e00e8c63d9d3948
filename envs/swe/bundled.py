"""The packages that come with grpoctl. After changing one, mine them again: python -m grpoctl.envs.swe.bundled"""

import functools
import tempfile
from pathlib import Path

from grpoctl import Context, Split

from .tasks.index import Index, Problem
from .tasks.mining import mine
from .tasks.project import Project, read_folder

FOLDER = Path(__file__).with_name("packages")
PACKAGES: dict[Split, tuple[str, ...]] = {
    "train": ("arith", "graphs", "ledger", "lists", "shapes", "words"),
    "val": ("units",),
    "test": ("almanac", "bits", "calc", "spans"),
}


@functools.cache
def bundled_problems() -> dict[Split, list[Problem]]:
    return {split: [problem for name in names for problem in _problems(name)] for split, names in PACKAGES.items()}


def _problems(name: str) -> list[Problem]:
    project, index = Project(read_folder(FOLDER / name)), Index.read(FOLDER / f"{name}.json")
    return [Problem(project, index, target) for target in index.targets]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        context = Context(owner=Path(cache).name, cache=Path(cache))
        for name in (name for names in PACKAGES.values() for name in names):
            index = mine(Project(read_folder(FOLDER / name)), context)
            (FOLDER / f"{name}.json").write_text(index.text(), "utf-8")
            print(f"{name}: {len(index.targets)} tasks")


if __name__ == "__main__":
    main()
