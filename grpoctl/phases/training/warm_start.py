"""`sft` and `dpo`: the training loop on fixed examples."""

import math
from collections.abc import Callable

from ...core.errors import UsageError
from ...core.mixture import sources_of
from ...core.progress import log
from ...core.settings import Settings
from ...learning.objectives.dpo import Dpo
from ...learning.objectives.sft import Sft
from ...session.session import Result, Session
from ...session.settings.inheritance import has_tasks
from .checkpoints import Checkpoints
from .final_test import final_test
from .loop import train
from .sources import Examples
from .splits import Splits, training_splits
from .trainability import check_start
from .warm_start_examples import examples

OBJECTIVES: dict[str, Callable[..., Sft | Dpo]] = {"sft": lambda chosen, _: Sft(chosen), "dpo": Dpo}


def run_warm_start(session: Session) -> Result:
    run_log, sources, weights, rollouts = session
    settings, kind = run_log.settings, run_log.run.kind
    _check(settings, kind)
    check_start(settings, weights.start)
    if settings.train.lag:
        log.warning(f"{kind} plays no episodes to train on, so train.lag has no effect.")
        run_log.amend({"train.lag": 0})
    if settings.train.guard:
        log.warning(f"train.guard checks GRPO's updates, so it has no effect on {kind}.")
        run_log.amend({"train.guard": None})
    splits = training_splits(run_log, sources) if has_tasks(settings) else Splits()
    chosen = examples(run_log, sources, weights.load_chat())
    source = Examples(len(chosen), min(settings.warm_start.batch_size, len(chosen)), settings.run.seed)
    if epochs := settings.train.num_train_epochs:
        run_log.amend({"train.steps": math.ceil(epochs * len(chosen) / source.size), "train.num_train_epochs": None})
    objective = OBJECTIVES[kind](chosen, settings.warm_start)
    at = train(run_log, objective, source, Checkpoints(run_log, weights, rollouts, splits.val), stopping=None)
    return {"steps": at.step, "examples": len(chosen), **final_test(run_log, weights, rollouts, splits.test)}


def _check(settings: Settings, kind: str) -> None:
    if bool(settings.warm_start.data) == bool(settings.train.from_run):
        raise UsageError(f"{kind} learns from either --from-run RUN or --data FILE. Give one of them.")
    picks = [own.rollout for own in (settings, *sources_of(settings).values())]
    if any(rollout.seeds or rollout.task_ids or rollout.split for rollout in picks):
        raise UsageError(f"{kind} picks no tasks. Give --seeds, --task-ids or --split to the `collect` before it.")
    if not has_tasks(settings) and (settings.reward.functions or settings.data.eval_path):
        raise UsageError(
            f"--reward and --eval-data evaluate on an environment's tasks, and for {kind} --data holds examples "
            "instead. Name the tasks with --env, or with --set data.path=FILE."
        )
