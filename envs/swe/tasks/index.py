"""What mining finds out about a project, and its file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .project import Project


@dataclass(frozen=True)
class Target:
    """A function to write, or with no `function` a whole module. `lines` is the size of the original."""

    id: str
    path: str
    function: str | None
    line: int
    lines: int
    failing: Sequence[str]


@dataclass(frozen=True)
class Index:
    """`tests` pass on the original, and the `ignored` ones do not. `scopes` gives the test files that run a module.

    `tolerated` lists what looks like a forgery on the original too, such as a plug-in's patch of pytest.
    """

    fingerprint: str
    timeout: int
    tests: Sequence[str]
    ignored: Sequence[str]
    scopes: Mapping[str, Sequence[str]]
    tolerated: Sequence[str]
    targets: Sequence[Target]

    @classmethod
    def read(cls, path: Path) -> "Index":
        fields = json.loads(path.read_bytes())
        return cls(**fields | {"targets": [Target(**target) for target in fields["targets"]]})

    def text(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


@dataclass(frozen=True)
class Problem:
    """Everything behind one task."""

    project: Project
    index: Index
    target: Target


def file_of(test: str) -> str:
    return test.partition("::")[0]
