"""Keeping this machine's paths and secrets out of what is published."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..core.layers import Layer, flatten, without
from ..registry.home import Home
from ..registry.runs import Run

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(r"(?i)(^|[._-])(token|secret|password|passwd|credentials?|auth|authorization|(api)?key)$")
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+")
PATH_IN_TEXT = re.compile(r"(?<![\w<.)\]\\])(?:~|\.\.?)?/(?:[^\s/'\"]+/)+")


def public_settings(run: Run) -> Layer:
    """The sandbox's settings are left out: they describe the machine or the cluster, not the training."""
    layer = without(flatten(run.settings), "sandbox")
    return {key: _public(key, value) for key, value in layer.items()}


def _public(key: str, value: Any) -> Any:
    if value is not None and SECRET_NAME.search(key):
        return HIDDEN
    if isinstance(value, dict):
        return {public_name(name): _public(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    return public_name(value) if isinstance(value, str) else value


def public_name(text: str) -> str:
    """A setting's text with each path cut to its last part. A Hub id has no leading slash, and stays."""
    if text.startswith(("/", "~/", "./", "../")):
        return Path(text).name
    return PATH_IN_TEXT.sub("", URL.sub(HIDDEN, TOKEN.sub(HIDDEN, text)))


def transcript_filter(home: Home, run: Run, token: str | None) -> Callable[[Any], Any]:
    """Hides this machine's own folders and secrets in JSON values. Other paths, as in a sandbox, are the task's."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    secrets += [str(value) for key, value in flatten(run.settings).items() if SECRET_NAME.search(key)]
    words = [re.escape(secret) for secret in [*secrets, token or ""] if len(secret) >= 8]
    words += [rf"{re.escape(folder)}(?![\w-])" for folder in sorted(_local_folders(home, run), key=len, reverse=True)]
    pattern = re.compile("|".join([*words, TOKEN.pattern]))

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(hide, value))
        return pattern.sub(HIDDEN, value) if isinstance(value, str) else value

    return hide


def _local_folders(home: Home, run: Run) -> set[str]:
    values: Iterable[Any] = flatten(run.settings).values()
    texts = [item for value in values for item in (value if isinstance(value, list) else [value])]
    named = [Path(text).parent for text in texts if isinstance(text, str) and text.startswith("/")]
    folders = [home.path, Path.cwd(), Path.home(), Path(sys.prefix), Path(__file__).parents[2], *named]
    return {str(folder) for folder in folders if folder.name and folder != Path("/usr")}
