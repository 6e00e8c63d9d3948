"""From the sources that a user listed, and the settings given beside them, to one layer for each source."""

import inspect
from typing import Any

from ...core.env import Env
from ...core.errors import UsageError, unknown
from ...core.layers import Layer, flatten, of_source, source_names, within, without
from ...core.mixture import RUN_WIDE, naming
from ...core.progress import log
from ...core.settings import SOURCE_SECTIONS
from ...core.source_entries import MIX, with_weight
from ...inputs.code.plugins import absolute, find_env, parse_reward
from ...inputs.tools.loop import ToolLoop

# One learner, one sampler and one schedule serve all sources.
AGENT_KEYS = ("env.agent", "env.agent_command", "env.agent_folder")
GRADERS = ("reward.functions", "judge.model")
COLUMNS = ("data.prompt", "data.answer", "data.images", "data.continue_final_message")


def with_listed(layer: Layer) -> Layer:
    """Make a mixture of several --env and --data, or of any with a weight.

    A lone --env that reads files is the environment of each --data, unless it has a weight of its own beside theirs.
    """
    envs, files = ([*map(with_weight, _several(layer.get(key)))] for key in ("env.name", "data.path"))
    if layer.get("env.name") == MIX and files:
        raise UsageError("--data and [[mix]] both name sources. Give each source in an entry of [[mix]].")
    if len(envs) < 2 and len(files) < 2 and all(weight is None for _, weight in envs + files):
        return layer | {key: found[0][0] for key, found in {"env.name": envs, "data.path": files}.items() if found}
    rest, reader = without(layer, "env.name", "data.path", *AGENT_KEYS), within(layer, *AGENT_KEYS)
    if len(envs) == 1 and files and not reader:
        (name, weight), lone = envs[0], len(files) == 1 and files[0][1] is None
        if (weight is None or lone) and find_env(absolute(name)).reads_data:
            reader, envs, files = {"env.name": name}, [], [(files[0][0], weight)] if lone else files
    if reader and not files:
        raise UsageError("An agent's tasks are the rows of a file. Give it with --data FILE.")
    listed = [({"env.name": name}, weight) for name, weight in envs]
    listed += [(reader | {"data.path": path}, weight) for path, weight in files]
    return flatten({MIX: [entry | {"weight": 1.0 if weight is None else weight} for entry, weight in listed]}) | rest


def _several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def check_entries(chosen: Layer, given: Layer, strict: bool) -> None:
    """Refuse sources that cannot be told apart from mistakes. Unless `strict`, they are a stored run's."""
    names = source_names(chosen)
    whole = [name for name in names if any(of_source(chosen, name).get(key) for key in ("env.name", "data.path"))]
    if chosen["env.name"] != MIX:
        raise UsageError(f"{MIX}.{names[0]} is a source of a mixture, and this run has only {chosen['env.name']}.")
    if not whole:
        raise UsageError("A mixture needs sources. List them with [[mix]], or by repeating --env and --data.")
    for name in names:
        if name not in whole:
            raise UsageError(f"{unknown('source', name, whole)} A new one needs an `env` or `data`.")
        for key, value in within(of_source(given, name), *RUN_WIDE).items() if strict else ():
            if value != chosen.get(key):
                raise UsageError(f"Source {name}: {key} is the same for all sources. Set it outside [[mix]].")
    if not any(chosen.get(f"{MIX}.{name}.weight", 1) for name in names):
        raise UsageError(f"Every source has the weight 0: {', '.join(names)}. Give at least one of them more.")
    for task in given.get("rollout.task_ids", ()) if names[1:] else ():
        if task.partition("/")[0] not in names:
            raise UsageError(f"In a mixture, --task-ids takes SOURCE/ID, such as {names[0]}/{task}.")


def shared_out(chosen: Layer, given: Layer, strict: bool) -> dict[str, Layer]:
    """What each source was given: its own entry, above those of the settings outside any entry that it can use."""
    shared = without(within(given, *SOURCE_SECTIONS), "env.name", "data.path", "rollout.task_ids", *RUN_WIDE)
    names = source_names(chosen)
    if not names[1:]:  # It is a plain run, which takes or refuses all of it.
        return {names[0]: shared | within(given, "rollout.task_ids") | of_source(given, names[0])}
    entries, own = ({name: of_source(layer, name) for name in names} for layer in (chosen, given))
    classes = {}
    for name in names:
        with naming(name):
            classes[name] = find_env(entries[name].get("env.name") or "prompts")
    graded = _graded(shared, own, classes)
    taken: dict[str, Layer] = {name: {} for name in names}
    for key, value in shared.items():
        takers = [name for name in names if _takes(key, classes[name], entries[name], shared, name in graded)]
        if value and strict:
            _check_takers(key, takers, own)
        for name in takers:
            taken[name][key] = value
    return {name: taken[name] | without(own[name], *RUN_WIDE) for name in names}


def _graded(shared: Layer, own: dict[str, Layer], classes: dict[str, type[Env]]) -> list[str]:
    """Who gets --reward and --judge: the sources with no reward, or if there is none, all that name no grader."""
    if not any(shared.get(key) for key in GRADERS):
        return list(own)
    open_to_it = [name for name in own if not any(own[name].get(key) for key in GRADERS)]
    needy = [name for name in open_to_it if not classes[name].rewarded or own[name].get("env.agent_command")]
    graded = needy or open_to_it
    if graded and (others := [name for name in own if name not in graded]):
        log.info(f"Graded as given: {', '.join(graded)}. With rewards of their own alone: {', '.join(others)}.")
    return graded


def _takes(key: str, env_class: type[Env], entry: Layer, shared: Layer, graded: bool) -> bool:
    section, name, *inner = key.split(".")
    if key.startswith("reward.args."):
        functions = shared.get("reward.functions") if graded else None
        return inner[0] in [parse_reward(spec).name for spec in functions or entry.get("reward.functions", [])]
    if key in (*GRADERS, "reward.success"):
        return graded
    if key in COLUMNS:
        return bool(entry.get("data.path")) and env_class.reads_columns
    if key == "data.eval_path":
        return bool(entry.get("data.path"))
    if key.startswith("env.args."):
        parameters = [] if env_class.__init__ is object.__init__ else inspect.signature(env_class).parameters.values()
        return any(parameter.name == inner[0] or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if section == "env":
        plain = (entry.get("env.name") or "prompts") == "prompts"
        return name in ("tools", "mcp", "mcp_shared") and (plain or issubclass(env_class, ToolLoop))
    return True


def _check_takers(key: str, takers: list[str], own: dict[str, Layer]) -> None:
    if not takers:
        raise UsageError(f"No source has a use for {key}. Leave it out, or give it to one: --set {MIX}.NAME.{key}=...")
    if key == "data.eval_path" and takers[1:]:
        raise UsageError(f"--eval-data is the val split of one source. Say which: --set {MIX}.{takers[0]}.{key}=FILE")
    if all(key in own[name] for name in takers):
        log.warning(f"Every source sets its own {key}, so the one outside [[mix]] has no effect.")


def agreed(defaults: dict[str, Layer], chosen: Layer) -> Layer:
    """Of the trained sources' defaults for the whole run, those that they all have."""
    wide = [
        without(layer, *SOURCE_SECTIONS) | within(layer, *RUN_WIDE)
        for name, layer in defaults.items()
        if chosen.get(f"{MIX}.{name}.weight", 1)
    ]
    common = {key: value for key, value in wide[0].items() if all(other.get(key) == value for other in wide)}
    if disputed := sorted({key for layer in wide for key in layer} - common.keys() - chosen.keys()):
        log.info(f"The sources' defaults differ, so grpoctl's own are used for: {', '.join(disputed)}.")
    return common
