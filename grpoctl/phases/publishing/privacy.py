"""What may be published: the settings that are known to be safe, and transcripts without this machine's folders."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_origin

from ...core.layers import FIELDS, Layer, flatten, within, without
from ...core.scrubbing import SCRUBBED, remember, scrubbed, scrubbed_error
from ...core.secret_settings import MARK
from ...core.settings import SOURCE_SECTIONS
from ...core.source_entries import MIX
from ...registry.home import Home
from ...registry.runs import Run

HIDDEN = "<hidden>"
# Of the settings that hold free text, only these are shown: what was trained, on what, and how it must be prompted.
PUBLIC_TEXT = (
    *("model.name", "model.revision", "model.adapter", "model.chat_template", "lora.targets"),
    *("env.name", "env.agent", "data.path", "data.eval_path", "data.prompt", "data.answer", "train.from_run"),
    *("data.images", "model.processor_kwargs"),
    *("warm_start.data", "warm_start.prompt", "warm_start.answer", "rollout.policy", "teacher.policy"),
    *("rollout.system", "rollout.prefill", "rollout.stop", "rollout.chat_template_kwargs"),
    *("rollout.split", "rollout.seeds", "rollout.task_ids", "run.report_to", "checkpoint.metric_for_best_model"),
    *("env.tools", "reward.functions", "reward.success", "judge.model", "judge.columns", "distill.source"),
)
LONGEST_NUMBER = 10**6  # A longer one may be an account's.
WORD = re.compile(r"[a-z_]{1,20}")
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+")
PATH_IN_TEXT = re.compile(r"(?<![\w<.)\]\\])(?:~|\.\.?)?/(?:[^\s/'\"]+/)+")


def public_settings(run: Run) -> Layer:
    """A run's settings as they may be published. The sandbox's are left out: they describe only the machine."""
    layer = without(flatten(run.settings), "sandbox", MIX)
    bundled = tuple(f"reward.args.{name}." for name in _bundled("grpoctl.rewards", layer["reward.functions"]))
    bundled += ("env.args.",) if _bundled("grpoctl.envs", [layer["env.name"]]) else ()
    public = {key: _public(key, value, key.startswith(bundled)) for key, value in layer.items()}
    for name, weight in run.weights.items():
        own = {"weight": weight} | within(public_settings(run.for_source(name)), *SOURCE_SECTIONS)
        public |= {f"{MIX}.{name}.{key}": value for key, value in own.items()}
    return public


def _bundled(group: str, specs: list[str]) -> set[str]:
    """Those of the plug-ins that are our own, none of which takes a secret."""
    ours = {entry.name for entry in entry_points(group=group) if entry.value.startswith("grpoctl.")}
    return ours & {spec.partition("@")[0] for spec in specs}


def _public(key: str, value: Any, bundled: bool) -> Any:
    if ".".join(key.split(".")[:2]) in PUBLIC_TEXT:
        return _map_strings(_public_text, value)
    if field := FIELDS.get(key):
        fixed = get_origin(field.annotation) is Literal or value == field.default or isinstance(value, int)
        return value if fixed or _is_plain(value) else HIDDEN
    return value if _is_plain(value) or (bundled and WORD.fullmatch(str(value))) else HIDDEN


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, float | None) or (isinstance(value, int) and abs(value) < LONGEST_NUMBER)


def _public_text(text: str) -> str:
    return public_name(scrubbed_error(MARK.sub(SCRUBBED, text))).replace(SCRUBBED, HIDDEN)


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A JSON value with each of its strings changed, keys too."""
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def public_name(text: str) -> str:
    """A setting's text with each path cut to its last part. A Hub id has no leading slash, and stays."""
    if text.startswith(("/", "~/", "./", "../")):
        return Path(text).name
    return PATH_IN_TEXT.sub("", URL.sub(HIDDEN, TOKEN.sub(HIDDEN, text)))


def transcript_filter(home: Home, run: Run, token: str | None) -> Callable[[Any], Any]:
    """A function that hides this machine's folders and secrets in JSON. Other paths, as in a sandbox, stay."""
    remember(token or "")
    folders = [rf"{re.escape(folder)}(?![\w-])" for folder in sorted(_local_folders(home, run), key=len, reverse=True)]
    pattern = re.compile("|".join([*folders, TOKEN.pattern, SCRUBBED]))
    return partial(_map_strings, lambda text: pattern.sub(HIDDEN, scrubbed(text)))


def _local_folders(home: Home, run: Run) -> set[str]:
    values: Iterable[Any] = flatten(run.settings).values()
    texts = [item for value in values for item in (value if isinstance(value, list) else [value])]
    named = [Path(text).parent for text in texts if isinstance(text, str) and text.startswith("/")]
    folders = [home.path, Path.cwd(), Path.home(), Path(sys.prefix), Path(str(files("grpoctl"))).parent, *named]
    return {str(folder) for folder in folders if folder.name and folder != Path("/usr")}
