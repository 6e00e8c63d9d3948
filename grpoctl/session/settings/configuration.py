"""From what a user asked for to the settings of a run."""

import warnings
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
    source_names,
    spread,
    within,
    without,
)
from ...core.mixture import RUN_WIDE, naming, sources_of
from ...core.progress import log
from ...core.settings import SOURCE_SECTIONS, Settings
from ...core.source_entries import MIX
from ...inputs.code.plugins import absolute, find_env, parse_reward
from ...inputs.config import DEFAULT_CONFIG, read_config, read_recipe
from ...inputs.tools.mcp_commands import from_anywhere
from ...inputs.tools.toolkit import env_with_tools
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS, Run, all_runs
from ...rollout.endpoint import check_endpoint
from ...rollout.grading.success import carried_over
from ..data.layouts import to_build_on
from ..launch import import_loader
from ..origins.distill_source import settled_source
from ..origins.references import Reference, resolve
from .agents import with_agent
from .device import default_dtype, device_for, unusable_gpu
from .mixing import COLUMNS, agreed, check_entries, shared_out, with_listed
from .remote import settled_judge
from .sampling import settled_sampler

DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "Qwen/Qwen2.5-1.5B-Instruct"}
WARM_STARTS = ("sft", "dpo")
ENVIRONMENT = ("env", "data", "reward", "judge", "sandbox", MIX)
PICKS = ("rollout.policy", "rollout.split", "rollout.seeds", "rollout.task_ids", "rollout.max_tasks")
PROMPTING = ("rollout.system", "rollout.chat_template_kwargs", "rollout.prefill", "rollout.stop")
SERVED = (
    *("model", "sampler", *PROMPTING, "rollout.max_new_tokens", "rollout.max_context", "rollout.max_concurrency"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.min_p", "rollout.ignore_eos"),
)
NEVER_INHERITED = (
    "model.device",
    "reward.shuffle",
    "lora.stack",
    "train.from_run",
    "train.allow_off_policy",
    "teacher",
    "distill",
)
MACHINERY = ("sampler", "ray", "model.loader", "train.sharding")
MOVABLE = (
    *("sampler", "ray", "train.sharding", "train.micro_batch_tokens", "train.gradient_checkpointing"),
    *("rollout.max_concurrency", "rollout.turn_timeout", "api.max_concurrency", "api.retries", "api.timeout"),
    "distill.server",
)
# Giving one of these sets the others aside, where they come from a layer below.
RIVALS = (
    ("train.steps", "train.num_train_epochs"),
    ("rollout.seeds", "rollout.task_ids"),
    ("model.name", "model.revision"),
    ("model.name", "rollout.policy"),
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
    given = _merge(*(_normalised(with_listed(layer)) for layer in layers))
    start = resolve(home, build(given).model.adapter)
    if kind in TRAINING_KINDS and start.run and not start.folder and start.step != 0:
        name = start.run.name
        raise UsageError(f"{name} is a {start.run.kind} run, with no adapter. For its episodes: --from-run {name}")
    source = resolve(home, given.get("train.from_run")) if kind in TRAINING_KINDS else Reference()
    if source.run and source.run.kind not in TRAINING_KINDS and not start.run and not start.folder:
        start = source
    inherited = _inherited(_as_named(start.run or source.run, given), kind)
    if not within(inherited, MIX) and any(key.endswith((".env.name", ".data.path")) for key in within(given, MIX)):
        given.setdefault("env.name", MIX)  # [mix.NAME] tables amend an inherited mixture, or else are one.
    if asked.whole_environment:
        inherited = without(inherited, *ENVIRONMENT)
    inherited = _for_the_model(inherited, given)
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
    chosen = _merge(inherited, given)
    if chosen.get("env.name") != inherited.get("env.name"):  # Its lengths and sizes were for the other environment.
        chosen = _merge(without(inherited, "rollout", "eval"), given)
        if start.run and not has_tasks(parse(start.run.settings)):
            chosen = within(inherited, *PROMPTING) | chosen  # It had no environment, so these go with the adapter.
    if "env.name" not in chosen and source.run and not chosen.get("data.path"):
        chosen = _merge(_inherited(source.run, kind), chosen)
    if chosen.get("data.path") or (kind in WARM_STARTS and chosen.get("warm_start.data")):
        chosen.setdefault("env.name", "prompts")
    if "env.name" not in chosen:
        chosen = _merge(_latest_environment(home), chosen)
    device = device_for(chosen.get("model.device", "auto"), bool(chosen.get("model.load_in_4bit")))
    resolving = Resolving(kind, device, dict(defaults or {}), stored=asked.whole_environment)
    mixed = chosen["env.name"] == MIX or within(chosen, MIX)
    settings = resolving.mixture(chosen, given, inherited) if mixed else resolving.plain(chosen, given)
    settings = changed(settings, _decided(settings, kind, start, device))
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
            chosen |= _absolute_paths(within(chosen, *given), env_class)
        settings = build(_merge(self.defaults, self._below(env_class), chosen))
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
            entries[name] = {"env.name": "prompts"} | _merge(without(below, *RUN_WIDE), own[name])
        if len(entries) == 1:
            ((name, entry),) = entries.items()
            return self.plain(whole | entry, own[name])
        defaults = {name: self._below(find_env(entry["env.name"])) for name, entry in entries.items()}
        whole = _merge(self.defaults, agreed(defaults, chosen), whole)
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
    given = _merge(*(_normalised(within(layer, *SERVED)) for layer in _layers(asked)))
    start = resolve(home, build(given).model.adapter)
    inherited = _for_the_model(_inherited(start.run, "eval"), given)
    if start.run and (script := inherited.get("rollout.policy")):
        raise UsageError(f"{start.run.name} was played by {script}, and has no weights. Name a training run.")
    chosen = _merge(dict(defaults), within(inherited, *SERVED), given)
    if not chosen.get("sampler.servers") and chosen.get("sampler.kind", "auto") == "auto":
        chosen["sampler.kind"] = "local"  # Only it gives a reply token by token.
    settings = build(chosen)
    device = device_for(settings.model.device, settings.model.load_in_4bit)
    return changed(settings, _decided(settings, "eval", start, device)), start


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


def has_tasks(settings: Settings) -> bool:
    """Whether there is an environment with tasks. A warm start on a file may have none."""
    return settings.env.name != "prompts" or bool(settings.data.path)


def absolute_reward(spec: str) -> str:
    target = parse_reward(spec).target
    return spec.replace(target, absolute(target), 1)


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


def _for_the_model(inherited: Layer, given: Layer) -> Layer:
    """Drop a run's `model` settings where another is named. Its template, precision and trust were for that model."""
    same = inherited.get("model.name") in (None, given.get("model.name") or inherited.get("model.name"))
    return inherited if same else without(inherited, "model")


def _normalised(layer: Layer) -> Layer:
    """Make paths absolute, so that a resume works from any folder."""
    settings, layer = build(layer), with_agent(dict(layer))
    for name in source_names(layer):
        with naming(name):
            layer |= as_source(name, _normalised(of_source(layer, name)))
        layer |= dict.fromkeys(within(layer, f"{MIX}.{name}.weight"), settings.mix[name].weight)
    if "rollout.task_ids" in layer:
        layer["rollout.task_ids"] = settings.rollout.task_ids
    for key in ("env.name", "env.agent", "rollout.policy", "teacher.policy"):
        if layer.get(key):
            layer[key] = absolute(str(layer[key]))
    if "env.tools" in layer:
        layer["env.tools"] = list(map(absolute, settings.env.tools))
    if "env.mcp" in layer:
        layer["env.mcp"] = list(map(from_anywhere, settings.env.mcp))
    if "reward.functions" in layer:
        layer["reward.functions"] = list(map(absolute_reward, settings.reward.functions))
    for key in ("data.path", "data.eval_path", "warm_start.data", "model.name", "model.chat_template"):
        if layer.get(key) and (path := Path(str(layer[key])).expanduser()).exists():
            layer[key] = str(path.resolve())
        elif key == "model.chat_template" and layer.get(key):
            raise UsageError(f"There is no chat template at {layer[key]}.")
    return layer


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


def _absolute_paths(layer: Layer, env_class: type[Env]) -> Layer:
    """Make the environment's path arguments absolute. A URL, or a name that is no path, stays as it is."""
    given = {key: layer.get(key) for key in (f"env.args.{name}" for name in env_class.path_arguments)}
    paths = {key: Path(value).expanduser() for key, value in given.items() if value and isinstance(value, str)}
    return {key: str(path.resolve()) for key, path in paths.items() if path.exists()}


def _merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        if merged.get("env.name") not in (None, layer.get("env.name", merged.get("env.name"))):
            merged = without(merged, "env", "data", "reward", "judge", "curriculum", *PICKS)  # They were for the other.
        if layer.get("env.name") == MIX:
            merged = without(merged, "data.path", "data.eval_path")
        if layer.get("env.name") or layer.get("data.path"):
            merged = without(merged, MIX)
        if layer.get("data.path") and "env.name" not in layer and not _reads_files(merged):
            merged = without(merged, "env", "reward", "judge", "curriculum", *PICKS)  # So that --data means `prompts`.
        if layer.get("reward.functions", merged.get("reward.functions")) != merged.get("reward.functions"):
            names = [f"reward.args.{parse_reward(spec).name}" for spec in layer["reward.functions"]]
            merged = without(merged, "reward.args") | within(merged, *names)
            if (rule := merged.get("reward.success")) and "reward.success" not in layer:
                before = merged.get("reward.functions", [])
                merged["reward.success"] = carried_over(rule, before, layer["reward.functions"])
        for rivals in RIVALS:
            if any(layer.get(key) not in (None, [], merged.get(key)) for key in rivals):
                merged = without(merged, *(key for key in rivals if key != "model.name"))
        merged |= layer
    return merged


def _reads_files(layer: Layer) -> bool:
    return "env.name" not in layer or (layer["env.name"] != MIX and find_env(layer["env.name"]).reads_data)


def _as_named(run: Run | None, given: Layer) -> Run | None:
    """Of a mixture, only the source with the given environment and file, if there is one such."""
    if run is None or not (named := within(given, "env.name", "data.path")):
        return run
    sources = [run.for_source(name) for name in run.weights]
    alike = [own for own in sources if within(flatten(own.settings), *named) == named]
    return alike[0] if len(alike) == 1 else run


def _inherited(run: Run | None, kind: str) -> Layer:
    if run is None:
        return {}
    layer = _inherited_of_one(run, kind)
    for name, weight in run.weights.items():
        own = within(_inherited_of_one(run.for_source(name), kind), *SOURCE_SECTIONS)
        layer |= as_source(name, {"weight": weight} | own)
    return layer


def _inherited_of_one(run: Run, kind: str) -> Layer:
    layer = without(to_build_on(run), MIX, *NEVER_INHERITED, *MACHINERY, "run.report_to", "warm_start")
    if not has_tasks(parse(run.settings)):
        layer = without(layer, *ENVIRONMENT, "rollout", "eval") | within(layer, *PROMPTING)
    if run.kind in WARM_STARTS:  # These describe how its examples were collected, perhaps one to a task.
        layer = without(layer, "rollout.num_generations", "rollout.temperature")
    if not (kind == run.kind == "train"):  # One kind's rate and length say nothing about another's.
        layer = without(layer, "grpo", "curriculum", "train", "checkpoint")
    if kind in TRAINING_KINDS or run.kind in TRAINING_KINDS:
        return without(layer, *PICKS)
    return layer if kind == run.kind else without(layer, *PICKS[1:])


def _latest_environment(home: Home) -> Layer:
    run = next((run for run in reversed(all_runs(home)) if has_tasks(parse(run.settings))), None)
    layer = within(flatten(run.given_settings), *ENVIRONMENT) if run else {}
    layer = without(layer, *everywhere(layer, *NEVER_INHERITED, "rollout", "eval", "curriculum"))
    name = " + ".join(source_names(layer)) or layer.setdefault("env.name", "extract")
    log.info(f"No environment was named: using {name}" + (f", as {run.name} did." if run else "."))
    return layer


def _decided(settings: Settings, kind: str, start: Reference, device: str) -> Layer:
    """The settings whose defaults depend on others."""
    layer: Layer = {"model.device": device, "model.adapter": start.exact, **_model(settings, start, device)}
    layer |= {} if kind == "train" else {"distill.source": None}
    layer |= settled_sampler(settings, device)
    if settings.model.loader == "unsloth" and device != "cuda":
        raise UsageError(f"Unsloth needs a GPU with CUDA, and this run is on {device}. Use --loader transformers.")
    if settings.model.device == "auto" and not settings.rollout.policy and (fault := unusable_gpu()):
        log.warning(f"Running on the CPU. {fault}")
    if settings.model.dtype == "auto":
        layer["model.dtype"] = default_dtype(device)
    if kind in TRAINING_KINDS:
        layer["train.learning_rate"] = settings.train.learning_rate or (1e-4 if settings.lora.enabled else 1e-6)
    if kind == "train" and settings.train.guard is None:  # Not as the default, which older stored runs would get too.
        layer["train.guard"] = True
    if kind == "train" and settings.grpo.beta is None:
        layer["grpo.beta"] = 0.04 if start.folder and not settings.distill.share else 0.0
    return layer


def _model(settings: Settings, start: Reference, device: str) -> Layer:
    config = start.adapter_config or {}
    name, base = settings.model.name, config.get("base_model_name_or_path")
    if settings.rollout.policy:
        return {"model.name": None}
    if name and base and name != base:
        warnings.warn(f"The adapter was trained on {base}, and is used on {name}.", stacklevel=1)
    if name:
        return {}
    if base:
        log.info(f"No model was named: using the adapter's base, {base}.")
        return {"model.name": base, "model.revision": settings.model.revision or config.get("revision")}
    if config:
        raise UsageError(f"The adapter {start.exact} does not name its base model. Give it with --model.")
    default = DEFAULT_MODELS["cuda" if device == "cuda" else "cpu"]
    log.info(f"No model was named: using {default}.")
    return {"model.name": default}
