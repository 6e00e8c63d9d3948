"""The phases that make or continue a run. Each returns what its command prints with --json."""

from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import UsageError
from ..core.layers import changed, everywhere, flatten, parse, plain_key, within, without
from ..core.progress import OnProgress, log
from ..core.settings import Settings
from ..registry.episodes import EpisodeStore
from ..registry.files import stored_files
from ..registry.home import Home
from ..registry.metrics import read_metrics
from ..registry.runs import TRAINING_KINDS, Run, get_run, update_run
from ..session.lifecycle import begin, carry_on
from ..session.origins.conditions import cut_short
from ..session.origins.provenance import of_a_reward, reward_input_hashes
from ..session.origins.references import Reference
from ..session.session import Result, Session, Work
from ..session.settings.configuration import MOVABLE, Asked, configure, moved
from ..session.settings.secrets import given_again
from .evaluation import run_collect, run_eval
from .inspection.showing import with_full_paths
from .rescoring import check_source, rescore_settings, run_rescore


def _train(session: Session) -> Result:
    from .training.grpo import run_training  # It brings in torch.

    return run_training(session)


def _warm_start(session: Session) -> Result:
    from .training.warm_start import run_warm_start

    return run_warm_start(session)


WORK: dict[str, Work] = {
    "collect": run_collect,
    "eval": run_eval,
    "train": _train,
    "sft": _warm_start,
    "dpo": _warm_start,
    "rescore": run_rescore,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"train.num_train_epochs": 3, "train.lr_scheduler_type": "linear"},
    "dpo": {"train.num_train_epochs": 1, "train.lr_scheduler_type": "linear"},
}


def start(home: Home, kind: str, name: str | None, asked: Asked, on_progress: OnProgress | None) -> Result:
    resolved, reference = configure(home, kind, asked, DEFAULTS.get(kind))
    return with_full_paths(home, begin(home, kind, name, resolved, reference, WORK[kind], on_progress))


def rescore(
    home: Home, run: str, name: str | None, settings: Mapping[str, Any], on_progress: OnProgress | None
) -> Result:
    source = get_run(home, run)
    check_source(home, source)
    resolved = rescore_settings(source, settings)
    provenance = {
        "hashes": reward_input_hashes(resolved),
        "pins": {key: value for key, value in source.provenance.get("pins", {}).items() if key == "tokenizer"},
        "played_as": source.played_as,
        "played_with": {key: value for key, value in source.hashes.items() if not of_a_reward(key)},
    }
    if stopped := cut_short(source):
        log.warning(f"{stopped} did not finish, so these are only its quickest episodes, which are no fair sample.")
        provenance["cut_short"] = stopped
    step = (source.result or {}).get("checkpoint") if source.kind in TRAINING_KINDS else None
    reference = Reference(run=source, step=step)
    return begin(home, "rescore", name, resolved, reference, run_rescore, on_progress, **provenance)


def resume(
    home: Home, run: str, steps: int | None, settings: Mapping[str, Any], on_progress: OnProgress | None
) -> Result:
    stored = get_run(home, run)
    if steps is not None and stored.kind not in TRAINING_KINDS:
        raise UsageError(f"--steps extends training, and {run} is a {stored.kind} run.")
    amend = amendment(home, stored, steps, settings)
    if steps in (None, stored.settings["train"]["steps"]) and _owes_nothing(home, stored):
        log.info(f"{run} is done.")
        return with_full_paths(home, stored.result or {})
    return with_full_paths(home, carry_on(home, run, WORK[stored.kind], on_progress, amend))


def amendment(home: Home, stored: Run, steps: int | None, settings: Mapping[str, Any]) -> Callable[[Run], Run]:
    """Check what a resume was asked to change, and give the function that stores it once the run is claimed."""
    before, asked = parse(stored.settings), flatten(settings)
    secrets = given_again(before, asked)
    machinery = moved(before, without(asked, *secrets, *map(plain_key, secrets)))

    def amend(claimed: Run) -> Run:
        layer = flatten(machinery.model_dump())
        layer = within(layer, *everywhere(layer, *MOVABLE)) | secrets
        return update_run(home, stored.name, settings=changed(_extended(home, claimed, steps), layer).model_dump())

    return amend


def _owes_nothing(home: Home, run: Run) -> bool:
    intact = home.folder(run.name).exists() and all(stored.intact() for stored in stored_files(home, run.name))
    result = run.result or {}
    errors = any(figures.get("errors") for figures in (result, result.get("start", {}), result.get("test", {})))
    return run.status == "done" and bool(result) and intact and not errors


def _extended(home: Home, run: Run, steps: int | None) -> Settings:
    """Store the run's new length, with how far it came under the old one, and give its settings."""
    settings = parse(run.settings)
    train = settings.train
    if steps is None or (steps == train.steps and not train.num_train_epochs):
        return settings
    if steps < train.steps and not train.num_train_epochs:
        raise UsageError(f"{run.name} has {train.steps} steps. --steps is the new total, and can only be more.")
    updated = [step for step, _ in read_metrics(home, run.name).get("loss", [])]  # A warm start's steps play nothing.
    taken = max([EpisodeStore(home, run.name).last_step(), *updated])
    provenance = run.provenance | {"horizons": [*run.provenance.get("horizons", []), [taken, train.steps]]}
    settings = changed(settings, {"train.steps": steps, "train.num_train_epochs": None})
    update_run(home, run.name, settings=settings.model_dump(), provenance=provenance, result=None)
    return settings
