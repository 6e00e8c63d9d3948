"""Reading what a project's tests need. Only names of packages reach pip: it would build a path or a URL on the host."""

import posixpath
import re
import tomllib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import charset_normalizer
from packaging.requirements import InvalidRequirement, Requirement

from grpoctl import UsageError

from .project import Project

TEST_GROUPS = ("test", "tests", "testing")
FILES = (
    "requirements.txt",
    "requirements-test.txt",
    "requirements_test.txt",
    "test-requirements.txt",
    "requirements/test.txt",
    "tests/requirements.txt",
)

_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(\S+)")
_ITSELF = re.compile(r"(?:(?:-e|--editable)[ =]*)?\./?(?:\[([\w.,\s-]*)\])?")


def pyproject(project: Project) -> dict[str, Any]:
    try:
        return tomllib.loads(project.files.get("pyproject.toml", b"").decode("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"The project's pyproject.toml is not valid TOML: {error}") from error


def for_tests(project: Project, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """pip's arguments, and the project's own extras. `given` may name its extras (`.[dev]`) and files (`-r FILE`)."""
    groups = pyproject(project).get("dependency-groups", {})
    lines = [item for name in TEST_GROUPS for item in groups.get(name, ()) if isinstance(item, str)]
    lines += [f"-r {name}" for name in FILES if name in project.files]
    arguments = []
    for word in re.findall(r"(?:(?:-r|--requirement|-e|--editable) )?\S+", " ".join(given)):
        file = _INCLUDE.fullmatch(word)
        if _ITSELF.fullmatch(word) or (file and posixpath.normpath(file[1]) in project.files):
            lines.append(word)
        else:
            arguments += word.split()
    lines = [*_expanded(project, lines, "", set())]
    extras = [
        name for line in lines if (own := _ITSELF.fullmatch(line)) for name in re.findall(r"[\w.-]+", own[1] or "")
    ]
    return [*by_name(line for line in lines if not _ITSELF.fullmatch(line)), *arguments], [*TEST_GROUPS, *extras]


def by_name(lines: Iterable[str]) -> list[str]:
    """The requirements that name a package of the index. Each other line gets a warning."""
    kept = []
    for line in lines:
        if requirement := _named(line):
            kept.append(requirement)
        else:
            warnings.warn(
                f"The project's requirement {line!r} is left out: only wheels of the index are installed. "
                "If the tests need it, make its wheel with `pip wheel` and give --env-arg install=/PATH/TO/WHEEL.",
                stacklevel=1,
            )
    return kept


def _named(line: str) -> str | None:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    # pip takes a name with a slash for a path, and a version after `===` may hold one.
    return None if requirement.url or not re.fullmatch(r"[^/\\@\r\n]+", line) else str(requirement)


def _expanded(project: Project, lines: Iterable[str], folder: str, seen: set[str]) -> Iterator[str]:
    """The lines, with those of the project's files in place of each `-r FILE`."""
    for line in lines:
        file = _INCLUDE.fullmatch(line)
        path = posixpath.normpath(posixpath.join(folder, file[1])) if file else ""
        if path not in project.files:
            yield line
        elif path not in seen:
            seen.add(path)
            text = str(charset_normalizer.from_bytes(project.files[path]).best() or "")
            text = re.sub(r"\\\r?\n|(^|\s)#.*|--hash[ =]\S+", " ", text, flags=re.M)
            yield from _expanded(
                project, filter(None, map(str.strip, text.splitlines())), posixpath.dirname(path), seen
            )
