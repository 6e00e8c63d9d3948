"""From what a user asked for to the settings of a run."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.env import Env
from ...core.errors import UsageError
from ...core.layers import (
    Layer,
    as_source,
    build,
    changed,
    everywhere,
    flatten,
    of_source,
    parse,
    spread,
    within,
    without,
)
from ...core.mixture import RUN_WIDE, naming, sources_of
from ...core.progress import log
from ...core.settings import SOURCE_SECTIONS, Settings
from ...core.source_entries import MIX
from ...inputs.code.plugins import find_env
from ...inputs.config import DEFAULT_CONFIG, read_config, read_recipe
from ...inputs.tools.toolkit import env_with_tools
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS
from ...rollout.endpoint import check_endpoint
from ..launch import import_loader
from ..origins.distill_source import settled_source
from ..origins.references import Reference, resolve
from .defaults import decided
from .device import device_for
from .inheritance import (
    ENVIRONMENT,
    PROMPTING,
    WARM_STARTS,
    as_named,
    for_the_model,
    has_tasks,
    inherited_from,
    latest_environment,
)
from .merging import merge
from .mixing import COLUMNS, agreed, check_entries, shared_out, with_listed
from .paths import absolute_paths, normalised
from .remote import settled_judge
from .sampling import settled_sampler

SERVED = (
    *("model", "sampler", *PROMPTING, "rollout.max_new_tokens", "rollout.max_context", "rollout.max_concurrency"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.min_p", "rollout.ignore_eos"),
)
MOVABLE = (
    *("sampler", "ray", "train.sharding", "train.micro_batch_tokens", "train.gradient_checkpointing"),
    *("rollout.max_concurrency", "rollout.turn_timeout", "api.max_concurrency", "api.retries", "api.timeout"),
    "distill.server",
)


@dataclass(frozen=True)
class Asked:
    """`settings` are dotted keys or nested tables, and stand above `config`, which stands above `recipe`.

    `config` is by default ./grpoctl.toml, if it exists; "" reads none. With `whole_environment`, nothing of the
    environment, its data or its rewards comes from the run that is named.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe: str | None = None
    config: str | Path | None = None
    whole_environment: bool = False


def configure(
    home: Home, kind: str, asked: Asked, defaults: Mapping[str, Any] | None = None
) -> tuple[Settings, Reference]:
    """Lay what was asked over the settings of the run that it names, the environment's defaults, and `defaults`."""
    layers = _layers(asked)
    if kind != "check":  # Before any environment is imported.
        import_loader(build(within(dict(ChainMap(*reversed(layers))), "model.loader", "rollout.policy")))
    given = merge(*(normalised(with_listed(layer)) for layer in layers))
    start = resolve(home, build(given).model.adapter)
    if kind in TRAINING_KINDS and start.run and not start.folder and start.step != 0:
        name = start.run.name
        raise UsageError(f"{name} is a {start.run.kind} run, with no adapter. For its episodes: --from-run {name}")
    source = resolve(home, given.get("train.from_run")) if kind in TRAINING_KINDS else Reference()
    if source.run and source.run.kind not in TRAINING_KINDS and not start.run and not start.folder:
        start = source
    inherited = inherited_from(as_named(start.run or source.run, given), kind)
    if not within(inherited, MIX) and any(key.endswith((".env.name", ".data.path")) for key in within(given, MIX)):
        given.setdefault("env.name", MIX)  # [mix.NAME] tables amend an inherited mixture, or else are one.
    if asked.whole_environment:
        inherited = without(inherited, *ENVIRONMENT)
    inherited = for_the_model(inherited, given)
    for section in ("api", "judge"):  # A key is for its own host.
        if given.get(url := f"{section}.base_url", inherited.get(url)) != inherited.get(url):
            inherited = without(inherited, f"{section}.key_variable")
    path = given.get("data.path")
    if path and ("data.path" in flatten(asked.settings) or path != inherited.get("data.path")):
        given.setdefault("data.use_splits", False)  # A project's config may name the very file that the run split.
    if path and path != inherited.get("data.path"):
        if dropped := [key for key in COLUMNS if inherited.get(key) and key not in given]:
            log.info(f"Not inherited, as it was chosen for another file: {', '.join(dropped)}.")
        inherited = without(inherited, *COLUMNS)
    if _has_tools(given) and not _has_tools(inherited) and inherited.get("env.name") == "prompts":
        inherited = without(inherited, "rollout.max_turns")  # With its one turn, no result would ever be read.
    chosen = merge(inherited, given)
    if chosen.get("env.name") != inherited.get("env.name"):  # Its lengths and sizes were for the other environment.
        chosen = merge(without(inherited, "rollout", "eval"), given)
        if start.run and not has_tasks(parse(start.run.settings)):
            chosen = within(inherited, *PROMPTING) | chosen  # It had no environment, so these go with the adapter.
    if "env.name" not in chosen and source.run and not chosen.get("data.path"):
        chosen = merge(inherited_from(source.run, kind), chosen)
    if chosen.get("data.path") or (kind in WARM_STARTS and chosen.get("warm_start.data")):
        chosen.setdefault("env.name", "prompts")
    if "env.name" not in chosen:
        chosen = merge(latest_environment(home), chosen)
    device = device_for(chosen.get("model.device", "auto"), bool(chosen.get("model.load_in_4bit")))
    resolving = Resolving(kind, device, dict(defaults or {}), stored=asked.whole_environment)
    mixed = chosen["env.name"] == MIX or within(chosen, MIX)
    settings = resolving.mixture(chosen, given, inherited) if mixed else resolving.plain(chosen, given)
    settings = changed(settings, decided(settings, kind, start, device))
    return changed(settings, settled_source(home, settings.distill, settings.model)), start


@dataclass(frozen=True)
class Resolving:
    """Lays `chosen` settings, of which the `given` ones were not inherited, over those of the environments.

    `stored` says that the given ones are those of a run.
    """

    kind: str
    device: str
    defaults: Layer
    stored: bool

    def plain(self, chosen: Layer, given: Layer) -> Settings:
        env_class = env_with_tools(chosen["env.name"], _has_tools(chosen))
        for key, flag in {"data.path": "--data", "data.eval_path": "--eval-data"}.items():
            if chosen.get(key) and not env_class.reads_data:
                mix = " To mix the two, give the file a weight: --data FILE@1" if flag == "--data" else ""
                raise UsageError(
                    f"{chosen['env.name']} does not read {flag}. Your own class does with reads_data = True.{mix}"
                )
        chosen = _with_columns(chosen, self.kind, env_class)
        if not self.stored:  # A stored path stays as it is, so that the two runs' arguments are the same.
            chosen |= absolute_paths(within(chosen, *given), env_class)
        settings = build(merge(self.defaults, self._below(env_class), chosen))
        _check_tools(settings)
        layer = settled_judge(settings) | ({} if self.kind == "train" else {"teacher.policy": None})
        return changed(settings, layer | ({"data.use_splits": True} if self.kind in TRAINING_KINDS else {}))

    def mixture(self, chosen: Layer, given: Layer, inherited: Layer) -> Settings:
        """Resolve each source as a plain run of it would be. A mixture of one is that run."""
        check_entries(chosen, given, strict=not self.stored)
        whole = without(chosen, MIX, *SOURCE_SECTIONS) | within(chosen, *RUN_WIDE, *PROMPTING)
        own = shared_out(chosen, given, strict=not self.stored)
        entries = {}
        for name in own:  # One that is listed again, as by a project's config, keeps its splits and all else.
            before, named = of_source(inherited, name), within(own[name], "env.name", "data.path")
            below = before if before and within(before, *named) == named else of_source(chosen, name)
            entries[name] = {"env.name": "prompts"} | merge(without(below, *RUN_WIDE), own[name])
        if len(entries) == 1:
            ((name, entry),) = entries.items()
            return self.plain(whole | entry, own[name])
        defaults = {name: self._below(find_env(entry["env.name"])) for name, entry in entries.items()}
        whole = merge(self.defaults, agreed(defaults, chosen), whole)
        layer = within(chosen, "rollout", "eval", "sandbox") | whole | {"env.name": MIX}
        alike = within(flatten(build(whole).model_dump()), *RUN_WIDE)
        for name, entry in entries.items():
            with naming(name):
                resolved = flatten(self.plain(whole | entry | alike, own[name]).model_dump())
            if not (weight := chosen.get(f"{MIX}.{name}.weight", 1.0)):  # Nothing has to be held out of it.
                resolved |= {"data.use_splits": False, "teacher.policy": None}
            layer |= as_source(name, {"weight": weight} | within(resolved, *SOURCE_SECTIONS))
        return build(layer)

    def _below(self, env_class: type[Env]) -> Layer:
        below = flatten(env_class.defaults) | (flatten(env_class.cpu_defaults) if self.device != "cuda" else {})
        return without(below, "train") if self.kind in WARM_STARTS else below  # Its rate and length are GRPO's.


def configure_policy(home: Home, asked: Asked, defaults: Mapping[str, Any]) -> tuple[Settings, Reference]:
    """As `configure` for `eval`, but only the settings of a policy that answers outside any environment."""
    if idle := without(flatten(asked.settings), *SERVED):
        raise UsageError(f"{min(idle)} has no effect outside a run. Leave it out.")
    given = merge(*(normalised(within(layer, *SERVED)) for layer in _layers(asked)))
    start = resolve(home, build(given).model.adapter)
    inherited = for_the_model(inherited_from(start.run, "eval"), given)
    if start.run and (script := inherited.get("rollout.policy")):
        raise UsageError(f"{start.run.name} was played by {script}, and has no weights. Name a training run.")
    chosen = merge(dict(defaults), within(inherited, *SERVED), given)
    if not chosen.get("sampler.servers") and chosen.get("sampler.kind", "auto") == "auto":
        chosen["sampler.kind"] = "local"  # Only it gives a reply token by token.
    settings = build(chosen)
    device = device_for(settings.model.device, settings.model.load_in_4bit)
    return changed(settings, decided(settings, "eval", start, device)), start


def moved(stored: Settings, asked: Mapping[str, Any]) -> Settings:
    """Give a run's settings on other machinery. Nothing that defines the run can change."""
    layer = flatten(asked)
    if fixed := without(layer, *everywhere(flatten(stored.model_dump()), *MOVABLE)):
        raise UsageError(f"A resume cannot change {min(fixed)}, only: {', '.join(MOVABLE)}.")
    settings = changed(stored, spread(layer, stored))
    if bool(settings.distill.server) != bool(stored.distill.server):
        raise UsageError("A resume can only move distill.server to another URL, in a run that began with one.")
    check_endpoint(settings.distill.server, None)
    for own in sources_of(settings).values():
        _check_tools(own)
    return changed(settings, settled_sampler(settings, settings.model.device)) if layer else settings


def _has_tools(layer: Layer) -> bool:
    return bool(layer.get("env.tools") or layer.get("env.mcp"))


def _check_tools(settings: Settings) -> None:
    if settings.env.has_tools and not has_tasks(settings):
        raise UsageError(
            "--tool and --mcp are for playing tasks, and there are none. Give a file of them with --set "
            "data.path=FILE. Examples to learn from show their tools in a column `tools`."
        )
    if settings.env.has_tools and settings.ray.address:
        raise UsageError("--tool and --mcp run in this process, so they cannot go with --ray. Leave that out.")


def _layers(asked: Asked) -> list[Layer]:
    config = DEFAULT_CONFIG if asked.config is None and DEFAULT_CONFIG.exists() else asked.config
    files = [read_recipe(asked.recipe) if asked.recipe else {}, read_config(config) if config else {}]
    return [*files, flatten(asked.settings)]


def _with_columns(layer: Layer, kind: str, env_class: type[Env]) -> Layer:
    """Refuse a choice of columns that nothing would read. Where a warm start has one file, it is for that one."""
    layer = dict(layer)
    for name in ("prompt", "answer"):
        if kind in WARM_STARTS and layer.get("warm_start.data") and not layer.get("data.path"):
            layer.setdefault(f"warm_start.{name}", layer.pop(f"data.{name}", None))
        elif kind in WARM_STARTS and layer.get(f"warm_start.{name}") and not layer.get("warm_start.data"):
            layer[f"data.{name}"] = layer.pop(f"warm_start.{name}")
    for key in COLUMNS:
        flag = {"data.prompt": "--prompt", "data.answer": "--answer"}.get(key, key)
        elsewhere = key == "data.images" and (layer.get("data.path") or layer.get("warm_start.data"))
        if layer.get(key) and not (elsewhere or (layer.get("data.path") and env_class.reads_columns)):
            raise UsageError(
                f"{flag} is for a file of prompts, and {layer['env.name']} reads none here. "
                "Leave it out, or give --data FILE with no --env."
            )
    return layer
