"""What a new run takes over from the run that it names, or from the latest one."""

from ...core.layers import (
    Layer,
    as_source,
    everywhere,
    flatten,
    parse,
    source_names,
    within,
    without,
)
from ...core.progress import log
from ...core.settings import SOURCE_SECTIONS, Settings
from ...core.source_entries import MIX
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS, Run, all_runs
from ..data.layouts import to_build_on
from .merging import PICKS

WARM_STARTS = ("sft", "dpo")
ENVIRONMENT = ("env", "data", "reward", "judge", "sandbox", MIX)
PROMPTING = ("rollout.system", "rollout.chat_template_kwargs", "rollout.prefill", "rollout.stop")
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


def inherited_from(run: Run | None, kind: str) -> Layer:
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


def as_named(run: Run | None, given: Layer) -> Run | None:
    """Of a mixture, only the source with the given environment and file, if there is one such."""
    if run is None or not (named := within(given, "env.name", "data.path")):
        return run
    sources = [run.for_source(name) for name in run.weights]
    alike = [own for own in sources if within(flatten(own.settings), *named) == named]
    return alike[0] if len(alike) == 1 else run


def for_the_model(inherited: Layer, given: Layer) -> Layer:
    """Drop a run's `model` settings where another is named. Its template, precision and trust were for that model."""
    same = inherited.get("model.name") in (None, given.get("model.name") or inherited.get("model.name"))
    return inherited if same else without(inherited, "model")


def latest_environment(home: Home) -> Layer:
    run = next((run for run in reversed(all_runs(home)) if has_tasks(parse(run.settings))), None)
    layer = within(flatten(run.given_settings), *ENVIRONMENT) if run else {}
    layer = without(layer, *everywhere(layer, *NEVER_INHERITED, "rollout", "eval", "curriculum"))
    name = " + ".join(source_names(layer)) or layer.setdefault("env.name", "extract")
    log.info(f"No environment was named: using {name}" + (f", as {run.name} did." if run else "."))
    return layer


def has_tasks(settings: Settings) -> bool:
    """Whether there is an environment with tasks. A warm start on a file may have none."""
    return settings.env.name != "prompts" or bool(settings.data.path)
