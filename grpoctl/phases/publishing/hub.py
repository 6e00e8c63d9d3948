"""Speaking to the Hub: who is logged in, whose a repository is, and one commit to it."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ...core.errors import RunError, UsageError
from ...core.progress import log
from ...reporting.card import Place
from .bundle import MANIFEST, Files, outdated

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."


@dataclass(frozen=True)
class Target:
    """A place that may be written to. `head` is its repository's commit, and None where there is no repository yet."""

    place: Place
    private: bool
    head: str | None = None
    present: tuple[str, ...] = ()


def parse_place(text: str, repo_type: str, user: str) -> Place:
    """Parse NAME or OWNER/NAME; for a Space, a folder may follow."""
    parts = text.strip("/").split("/")
    repo, folders = "/".join(parts[:2] if parts[1:] else [user, text]), parts[2:]
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UsageError(
            f"{text!r} cannot name a repository. Write OWNER/NAME in letters, digits, - _ and ."
        ) from error
    if folders and (repo_type != "space" or not all(re.fullmatch(r"\w[\w.-]*", folder) for folder in folders)):
        raise UsageError(f"{text!r} cannot be pushed to. Write --repo OWNER/NAME, or --space OWNER/NAME/FOLDER.")
    return Place(repo, repo_type, "/".join(folders))


def logged_in_user() -> str:
    if not get_token():
        raise UsageError(f"You are not logged in to the Hub. {LOG_IN}")
    with _asking("Checking the login"):
        account = HfApi().whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UsageError(f"Your Hub token can only read. {LOG_IN}")
    return str(account["name"])


def inspect(place: Place, identity: str | None, public: bool, force: bool) -> Target:
    """Refuse a place that holds anything but the work of the run with `identity`, or that is public unasked."""
    with _asking(f"Looking at {place}"):
        try:
            info: Any = HfApi().repo_info(place.repo, repo_type=place.repo_type)
        except RepositoryNotFoundError:
            return Target(place, private=not public)
        prefix = _prefix(place)
        names = [file.rfilename for file in info.siblings or [] if file.rfilename != ".gitattributes"]
        present = tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))
        ours = MANIFEST in present and identity is not None and _owner(place, info.sha) == identity
    if present and not (ours or force):
        raise UsageError(f"{place} holds files that this run did not push. Name another, or pass --force to overwrite.")
    if not (info.private or public):
        raise UsageError(f"{place.repo} is public. To publish there for all to see, pass --public.")
    if info.private and public:
        log.warning(f"{place.repo} exists and is private. It stays so until you change that in its settings.")
    return Target(place, bool(info.private), info.sha, present)


def _owner(place: Place, commit: str | None) -> object:
    with tempfile.TemporaryDirectory() as scratch:
        file = HfApi().hf_hub_download(
            place.repo, _prefix(place) + MANIFEST, repo_type=place.repo_type, revision=commit, cache_dir=scratch
        )
        try:
            return json.loads(Path(file).read_bytes())["id"]
        except (ValueError, LookupError, TypeError):
            return None


def commit(target: Target, files: Files, message: str) -> tuple[str, str]:
    """Commit all the files or none, and give the commit's id and its address."""
    api, place, prefix = HfApi(), target.place, _prefix(target.place)
    with _asking(f"Pushing to {place}"):
        if target.head is None:
            sdk = "static" if place.repo_type == "space" else None
            api.create_repo(place.repo, repo_type=place.repo_type, private=target.private, space_sdk=sdk)
        made = api.create_commit(
            place.repo,
            [
                *(CommitOperationAdd(prefix + name, content) for name, content in files.items()),
                *(CommitOperationDelete(prefix + name) for name in outdated(target.present, files)),
            ],
            commit_message=message,
            repo_type=place.repo_type,
            parent_commit=target.head,  # So that what someone pushed since we looked is not overwritten.
        )
    return made.oid, made.commit_url


def _prefix(place: Place) -> str:
    return f"{place.folder}/" if place.folder else ""


@contextmanager
def _asking(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors share no base class.
        causes = [cause for cause in (error, error.__cause__) if cause]
        statuses = [response.status_code for cause in causes if (response := getattr(cause, "response", None))]
        if {401, 403} & set(statuses):
            raise UsageError(f"{doing} failed: the Hub refused the token ({statuses[0]}). {LOG_IN}") from error
        reason = f"the Hub answered {statuses[0]}" if statuses else " ".join(str(causes[-1]).split())[:300]
        detail = getattr(causes[-1], "server_message", None)
        raise RunError(f"{doing} failed: {reason.rstrip('.')}{f' ({detail})' if detail else ''}.") from error
