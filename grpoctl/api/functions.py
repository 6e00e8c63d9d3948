"""The functions of the commands that take settings. Each returns what its command prints with --json."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..core.errors import RunError, UsageError
from ..core.layers import Layer, flatten, of_source, parse, plain_key, source_names
from ..core.progress import OnProgress, log
from ..core.source_entries import MIX, with_weight
from ..display.console import saying
from ..display.progress import progress_display
from ..inputs.code.loading import check_may_start
from ..inputs.code.objects import providing
from ..inputs.code.plugins import absolute, parse_reward
from ..phases import running
from ..phases.sweeping import rounds
from ..registry.home import Home, open_home
from ..registry.runs import Run, get_run
from ..session.launch import take_part
from ..session.session import Result
from ..session.settings.configuration import Asked
from .keywords import SOURCES, layer_of, storable, with_ref
from .options import Options, options_of
from .tried import Tried, values_to_try

Settings = Mapping[str, Any] | None
Config = str | Path | None

# What `resume` takes again, since a run cannot store objects.
AGAIN = {
    key: options_of("train")[key]
    for key in ("reward", "env", "agent", "tool", "policy", "teacher", "data", "eval_data")
}


def collect(
    settings: Settings = None,
    *,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Play tasks, and store the episodes. Options as keywords, and `settings` by dotted keys, are as for `train`."""
    return _start("collect", name, Asked(_layer("collect", settings, options), recipe, config), on_progress)


def evaluate(
    settings: Settings | str = None,
    *,
    ref: str | Path | None = None,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Have `ref`, which may also come first, play held-out tasks.

    Options as keywords, and `settings` by dotted keys, are as for `train`.
    """
    if isinstance(settings, str):
        settings = with_ref({"model.adapter": settings}, ref)
    layer = with_ref(_layer("eval", settings, options), ref)
    return _start("eval", name, Asked(layer, recipe, config), on_progress)


def train(
    settings: Settings = None,
    *,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    from_dpo: str | Path | None = None,
    push: bool = False,
    repo: str | None = None,
    public: bool = False,
    **options: Any,
) -> Result:
    """Train with GRPO, validating on the way, and end with a held-out test.

    Each of the command's options is a keyword, as in `max_new_tokens=16`. `settings` maps dotted keys, as `--set` takes
    them, to values. Keywords stand above those, which stand above `config`, a TOML file (by default ./grpoctl.toml if
    it exists, and "" for none), which stands above the bundled `recipe`. `on_progress` is called with a `Progress` as
    the run goes, in place of the display. Raises `UsageError` for bad input, and `RunError` where the run could not
    go on.

    For a mixture, `env` and `data` take lists of `(source, weight)`. Or `mix` lists a dict for each source, with its
    `name`, its `weight`, and any of these keywords or settings that are to be its own.
    """
    layer = with_ref(_layer("train", settings, options), from_dpo)
    _check_push(push, repo, public)
    result = _start("train", name, Asked(layer, recipe, config), on_progress)
    return result | {"push": _push(result["run"], repo, public)} if push else result


def sweep(
    settings: Settings = None,
    *,
    try_: Tried = None,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    from_dpo: str | Path | None = None,
    push: bool = False,
    repo: str | None = None,
    public: bool = False,
    **options: Any,
) -> Result:
    """Train a candidate for each combination in `try_`, such as `{"lora.r": [8, 32]}`, by successive halving on val.

    `best` names the winner, whose result is `winner`. `runs` has each candidate's `verdict` against it, best first.
    All else is as for `train`.
    """
    layer, tried = with_ref(_layer("sweep", settings, options), from_dpo), values_to_try(try_)
    _check_push(push, repo, public)
    with _working(layer) as (home, plain), _watching(on_progress) as watch:
        result = rounds.start(home, name, Asked(plain, recipe, config), tried, watch)
    return result | {"push": _push(result["best"], repo, public)} if push else result


def sft(
    settings: Settings = None,
    *,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Imitate the best episodes of `from_run`, or the examples in `data`.

    Options as keywords, and `settings` by dotted keys, are as for `train`.
    """
    return _start("sft", name, Asked(_layer("sft", settings, options), recipe, config), on_progress)


def dpo(
    settings: Settings = None,
    *,
    name: str | None = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Learn preferences from the groups of `from_run`, or the pairs in `data`.

    Options as keywords, and `settings` by dotted keys, are as for `train`.
    """
    return _start("dpo", name, Asked(_layer("dpo", settings, options), recipe, config), on_progress)


def rescore(
    run: str,
    settings: Settings = None,
    *,
    name: str | None = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Grade a run's stored episodes again, as a new run, without the model.

    It takes the options and settings of grading, such as `reward` or `judge`. The environment's own reward stays.
    """
    layer = _layer("rescore", settings, options, {key: AGAIN[key] for key in ("env", "agent", "tool")})
    with _working(layer, create=False) as (home, plain), _watching(on_progress) as watch:
        changes = _new(plain, get_run(home, run), "env.name", "env.agent", "env.tools")
        return running.rescore(home, run, name, changes, watch)


def resume(
    run: str,
    *,
    steps: int | None = None,
    settings: Settings = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Do whatever the run still owes, with its stored settings. `steps` is a training run's new total.

    Options and `settings` can move it to other machinery, such as new servers or smaller micro-batches. What the run
    was given as objects, it needs again, as `reward`, `env`, `agent`, `tool`, `policy` or `teacher`.
    """
    layer = _layer("resume", settings, options, AGAIN)
    with _working(layer, create=False) as (home, plain), _watching(on_progress) as watch:
        changes = _new(plain, stored := get_run(home, run), *(option.key for option in AGAIN.values()))
        go_on = rounds.resume if stored.kind == "sweep" else running.resume
        return go_on(home, run, steps, changes, watch)


def compare(
    first: str,
    *others: str,
    metric: str = "reward",
    force: bool = False,
    settings: Settings = None,
    recipe: str | None = None,
    config: Config = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Compare each of `others` with `first`. A training run alone is its start against its final test.

    With options or `settings`, such as `env` or `data`, they first play there, as in `evaluate`. Mixtures also give
    `by_source`, with a whole comparison for each source, and `worse_sources`.
    """
    from ..phases.results import comparison

    check_may_start()  # It may have to evaluate.
    refs, layer = [first, *others], layer_of(options_of("compare"), settings, options)
    if not (layer or recipe or config):
        return comparison.compare(refs, metric, force, on_progress)
    with _working(layer, create=False) as (_, plain), _watching(on_progress) as watch:
        return comparison.compare(refs, metric, force, watch, Asked(plain, recipe, config or ""))


def check(
    settings: Settings = None, *, tasks: int = 3, recipe: str | None = None, config: Config = None, **options: Any
) -> Result:
    """Play `tasks` tasks of each split. `problems` lists what is wrong, and `passed` says that it is empty."""
    from ..phases.inspection import checking

    with _working(_layer("check", settings, options)) as (home, plain):
        return checking.check(home, Asked(plain, recipe, config), tasks)


def doctor(
    settings: Settings = None,
    *,
    recipe: str | None = None,
    config: Config = None,
    self_test: bool = False,
    **options: Any,
) -> Result:
    """`checks` lists what was found, and `passed` says that none is a problem. `memory` is for `train` as asked.

    With `self_test`, the checks are instead of the fast paths, training, recovery and resuming, on random weights. One
    that is `dropped` fails too, and `left_out` names those that eight minutes had no room for.
    """
    from ..phases.upkeep.doctor import doctor

    layer = _layer("doctor", settings, options)
    if self_test:
        return _self_test(layer | {key: value for key, value in {"recipe": recipe, "config": config}.items() if value})
    with _working(layer) as (_, plain):
        return doctor(plain, recipe=recipe, config=config)


def _self_test(given: Layer) -> Result:
    from ..phases.upkeep.self_test.runner import self_test

    if unused := sorted(given.keys() - {"model.device"}):
        raise UsageError(f"The self-test makes its own models, and takes only model.device. Leave out {unused[0]}.")
    device = parse(given).model.device
    with nullcontext() if log.hasHandlers() else saying():
        return self_test(device)


def _layer(command: str, settings: Settings, keywords: Mapping[str, Any], more: Options | None = None) -> Layer:
    """Every function begins here."""
    check_may_start()
    if command not in ("check", "doctor"):
        take_part()
    return layer_of(options_of(command) | (more or {}), settings, keywords)


def _start(kind: str, name: str | None, asked: Asked, on_progress: OnProgress | None) -> Result:
    with _working(dict(asked.settings)) as (home, plain), _watching(on_progress) as watch:
        return running.start(home, kind, name, Asked(plain, asked.recipe, asked.config), watch)


@contextmanager
def _working(layer: Layer, create: bool = True) -> Iterator[tuple[Home, Layer]]:
    """The home, and the layer as a run can store it. A program that has set up logging keeps the messages."""
    with open_home(create) as home, ExitStack() as held:
        home.require_writable()
        if not log.hasHandlers():
            held.enter_context(saying())
        plain, objects = storable(layer, home)
        with providing(objects):
            yield home, plain


def _watching(on_progress: OnProgress | None) -> AbstractContextManager[OnProgress]:
    return nullcontext(on_progress) if on_progress else progress_display()


def _new(layer: Layer, run: Run, *repeatable: str) -> Layer:
    """The layer without those of the `repeatable` keys, and of the entries of `mix`, that name what the run has."""
    whole = flatten(run.settings)
    whole["data.path"] = whole["warm_start.data"] or whole["data.path"]
    sources = {name: of_source(whole, name) | {"weight": weight} for name, weight in run.weights.items()}
    if not sources and layer.get("env.name") == MIX and len(names := source_names(layer)) == 1:
        sources[names[0]] = whole | {"weight": layer[f"{MIX}.{names[0]}.weight"]}  # It was stored as the plain run.

    def repeats(key: str, value: Any) -> bool:
        if key.startswith(f"{MIX}."):
            stored, own = sources.get(key.split(".")[1], {}), plain_key(key)
            return _repeats(stored, own, value) if own in repeatable else stored.get(own) == value
        if key not in repeatable or value == MIX:
            return key in repeatable
        several = isinstance(value, list) and key != "env.tools"
        items = [with_weight(item)[0] if key in SOURCES else item for item in (value if several else [value])]
        return all(any(_repeats(stored, key, item) for stored in (whole, *sources.values())) for item in items)

    return {key: value for key, value in layer.items() if not repeats(key, value)}


def _repeats(stored: Layer, key: str, value: Any) -> bool:
    specs = [value] if isinstance(value, str) else value
    if key == "env.tools":
        return bool(stored.get(key) == [absolute(spec) for spec in specs])
    if key != "reward.functions":
        return bool(stored.get(key) in (value, absolute(str(value)), str(Path(str(value)).resolve())))
    own = {reward.target: reward.weight for reward in map(parse_reward, stored.get(key, []))}
    return all(
        (target := absolute(reward.target)) in own and (spec == reward.target or reward.weight == own[target])
        for spec, reward in zip(specs, map(parse_reward, specs), strict=True)
    )


def _check_push(push: bool, repo: str | None, public: bool) -> None:
    if push:
        from ..phases.publishing.push import check_before_training

        check_before_training(repo, public)
    elif repo or public:
        raise UsageError("--repo and --public say how to push. Add --push.")


def _push(run: str, repo: str | None, public: bool) -> Result:
    from ..phases.publishing.push import push

    try:
        return push(run, repo=repo, public=public)
    except (UsageError, RunError) as error:
        options = (f" --repo {repo}" if repo else "") + (" --public" if public else "")
        raise RunError(
            f"{error}\n{run} is trained and kept. To try again: grpoctl push {run} --hub{options}"
        ) from error
