"""The phases that make or continue a run. Each returns what its command prints with --json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from ..core.progress import OnProgress, log
from ..registry.episodes import EpisodeStore
from ..registry.files import stored_files
from ..registry.home import Home, open_home
from ..registry.runs import TRAINING_KINDS, Run, get_run, update_run
from .configuration import Asked, configure
from .evaluation import run_collect, run_eval
from .inspection import with_full_paths
from .lifecycle import begin, carry_on
from .session import Result, Session, Work


def _train(session: Session) -> Result:
    from .training import run_training  # It brings in torch.

    return run_training(session)


WORK: dict[str, Work] = {"collect": run_collect, "eval": run_eval, "train": _train}
DEFAULTS: dict[str, dict[str, Any]] = {}


class Phase:
    """Call it to start a run of its kind.

    `settings` maps dotted keys, as `--set` takes them, to values. `config` is a TOML file: by default
    ./grpoctl.toml if it exists, and "" for none. `on_progress` is called with a `Progress` as the run goes.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __call__(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        recipe: str | None = None,
        config: str | Path | None = None,
        on_progress: OnProgress | None = None,
    ) -> Result:
        with open_home(create=True) as home:
            resolved, start = configure(home, self.kind, Asked(settings or {}, recipe, config), DEFAULTS.get(self.kind))
            return with_full_paths(home, begin(home, self.kind, name, resolved, start, WORK[self.kind], on_progress))


collect = Phase("collect")
evaluate = Phase("eval")
train = Phase("train")


def resume(run: str, *, steps: int | None = None, on_progress: OnProgress | None = None) -> Result:
    """Do whatever the run still owes, with its stored settings. `steps` is a training run's new total."""
    with open_home() as home:
        stored = get_run(home, run)
        if steps is not None and stored.kind not in TRAINING_KINDS:
            raise UsageError(f"--steps extends training, and {run} is a {stored.kind} run.")
        if steps in (None, stored.settings["train"]["steps"]) and _owes_nothing(home, stored):
            log.info(f"{run} is done.")
            return with_full_paths(home, stored.result or {})
        result = carry_on(home, run, WORK[stored.kind], on_progress, lambda run: _extended(home, run, steps))
        return with_full_paths(home, result)


def _owes_nothing(home: Home, run: Run) -> bool:
    intact = all(stored.intact() for stored in stored_files(home, run.name))
    return run.status == "done" and intact and not (run.result or {}).get("errors")


def _extended(home: Home, run: Run, steps: int | None) -> Run:
    train = run.settings["train"]
    if steps is None or (steps == train["steps"] and not train["num_train_epochs"]):
        return run
    if steps < train["steps"] and not train["num_train_epochs"]:
        raise UsageError(f"{run.name} has {train['steps']} steps. --steps is the new total, and can only be more.")
    horizons = [*run.provenance.get("horizons", []), [EpisodeStore(home, run.name).last_step(), train["steps"]]]
    settings = run.settings | {"train": train | {"steps": steps, "num_train_epochs": None}}
    return update_run(
        home, run.name, settings=settings, provenance=run.provenance | {"horizons": horizons}, result=None
    )
