"""The tasks of a user's repository: fetched, installed and mined once, then read from the cache."""

import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from grpoctl import Context, Split, UsageError, content_id

from ..cache import made_once
from .index import Index, Problem
from .installing import install, write_folder
from .mining import mine
from .project import Project, read_folder

FORMAT = 1
"""Raise it when mining changes what it stores."""

SHARES: dict[Split, float] = {"test": 0.15, "val": 0.1}

log = logging.getLogger(__name__)

_URL = re.compile(r"[\w+]+://|[\w.-]+@[\w.-]+:")
_loading = threading.Lock()
_loaded: dict[tuple[str, str, Path, tuple[str, ...]], dict[Split, list[Problem]]] = {}


def repo_problems(repo: str, extra: tuple[str, ...], context: Context) -> dict[Split, list[Problem]]:
    """A run reads its repository once, so editing it meanwhile changes no task."""
    key = (context.owner, repo, context.cache, extra)
    with _loading:
        if key not in _loaded:
            project, index = _cached(repo, extra, context)
            if not index.targets:
                raise UsageError(f"{repo} gave no task: no test fails when a function is stubbed. Add tests.")
            _loaded[key] = split_problems([Problem(project, index, target) for target in index.targets])
        return _loaded[key]


def _cached(repo: str, extra: Sequence[str], context: Context) -> tuple[Project, Index]:
    cache = context.cache.resolve()
    local = None if _URL.match(repo) else _read_local(repo, cache)
    platform = (sys.implementation.cache_tag, sysconfig.get_platform())
    folder = cache / "swe" / content_id(FORMAT, local.fingerprint if local else repo, extra, platform)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Which tests pass depends on the programs in the sandbox.
    kind = "bubblewrap" if context.sandbox.kind == "auto" else context.sandbox.kind
    index = folder / f"index-{content_id(kind, context.sandbox.image)}.json"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            log.info(f"Installing the dependencies of {repo}. This and mining happen once.")
            _prepare(local or repo, extra, folder, context)
    project = Project(read_folder(folder / "project"), (folder / "libraries",))
    return project, Index.read(made_once(index, lambda: mine(project, context).text()))


def _read_local(repo: str, cache: Path) -> Project:
    folder = Path(repo).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(
            f"{repo} is neither a folder nor a git URL. Give --env-arg repo= the root of a pytest project."
        )
    return Project(read_folder(folder, cache))


def _prepare(origin: Project | str, extra: Sequence[str], folder: Path, context: Context) -> None:
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)  # A killed run may have left one.
    # The pip of a killed run may still be writing, so each attempt has a folder of its own.
    attempt = draft / str(os.getpid())
    (attempt / "ready").mkdir(parents=True)
    try:
        project = _clone(origin, attempt / "clone") if isinstance(origin, str) else origin
        if not project.sources:
            raise UsageError("The repository has no Python source. Give --env-arg repo= the root of a pytest project.")
        built = install(project, extra, attempt / "ready" / "libraries", attempt / "build", context)
        write_folder(attempt / "ready" / "project", {**project.files, **built})
        (attempt / "ready").rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _clone(url: str, folder: Path) -> Project:
    if shutil.which("git") is None:
        raise UsageError("git is not installed. Install it, or give --env-arg repo= a folder.")
    address, _, branch = url.partition("#")
    command = ["git", "clone", "--quiet", "--depth=1", *([f"--branch={branch}"] if branch else []), "--", address]
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    done = subprocess.run([*command, str(folder)], env=env, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        why = done.stderr.strip().partition("\n")[0]
        raise UsageError(f"git could not clone {url}: {why}\nCheck the URL, or clone it yourself and give the folder.")
    return Project(read_folder(folder))


def split_problems(problems: Sequence[Problem]) -> dict[Split, list[Problem]]:
    """By module, since a task's workspace shows the rest of its module. The smallest modules are held out."""
    by_module = len({problem.target.path for problem in problems}) > len(SHARES)
    if not by_module:
        warnings.warn(
            "The repository has tasks in fewer than 3 modules, so it is split by task: "
            "training sees the solutions of held-out tasks, and held-out scores mean little.",
            stacklevel=1,
        )
    units = [problem.target.path if by_module else problem.target.id for problem in problems]
    sizes = Counter(units)
    left = sorted(sizes, key=lambda unit: (sizes[unit], content_id(unit)))
    places: dict[str, Split] = {}
    for still_to_fill, (split, share) in zip((2, 1), SHARES.items(), strict=True):
        count = 0
        while count < share * len(problems) and len(left) > still_to_fill:
            count += sizes[left[0]]
            places[left.pop(0)] = split
    splits: dict[Split, list[Problem]] = {"train": [], "val": [], "test": []}
    for unit, problem in zip(units, problems, strict=True):
        splits[places.get(unit, "train")].append(problem)
    return splits
