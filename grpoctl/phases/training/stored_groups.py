"""`train --from-run`: episodes that `collect` stored, as a run's first batches."""

from itertools import groupby

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.layers import parse
from ...core.progress import log
from ...core.task import Task
from ...registry.episodes import EpisodeStore
from ...registry.runs import get_run
from ...session.origins.conditions import changed_tasks, differences, reward_conditions, start_conditions
from ...session.run_log import RunLog


def stored_groups(run_log: RunLog, tasks: list[Task]) -> tuple[list[list[Episode]], bool]:
    """The source's groups on training tasks, and whether another policy than the starting one played them."""
    if not run_log.settings.train.from_run:
        return [], False
    source, run = get_run(run_log.home, run_log.settings.train.from_run), run_log.run
    if source.weights or run.weights:
        raise UsageError(
            "train --from-run cannot keep to a mixture's weights. Leave it out, or begin with a warm start: "
            f"grpoctl sft --from-run {source.name}"
        )
    if source.played_as != "collect" or source.status != "done":
        raise UsageError(
            f"--from-run takes a finished `collect`, and {source.name} is a {source.status} {source.kind}."
        )
    played = parse(source.settings)
    if played.rollout.policy:
        raise UsageError(
            f"A script played {source.name}, so it has no sampled tokens. Use `sft --from-run {source.name}`."
        )
    if source.provenance["pins"]["tokenizer"] != run.provenance["pins"]["tokenizer"]:
        raise UsageError(f"{source.name} was played with another tokenizer. Use `sft --from-run {source.name}`.")
    if different := differences(reward_conditions(source), reward_conditions(run)):
        raise UsageError(f"{source.name} was scored in another way than this run will be: {different}.")
    different = differences(start_conditions(source), start_conditions(run))
    if different and not run_log.settings.train.allow_off_policy:
        raise UsageError(
            f"Another policy played {source.name} ({different}). If that is meant, pass --allow-off-policy."
        )
    if played.sampler.kind != "local" and (played.rollout.top_k or played.rollout.top_p != 1 or played.rollout.min_p):
        raise UsageError(
            f"A server played {source.name} with min-p, top-p or top-k, so its log-probs give wrong ratios. "
            "Collect without."
        )
    wanted = {task.id for task in tasks}
    groups = [list(group) for _, group in groupby(EpisodeStore(run_log.home, source.name).read(), lambda e: e.group)]
    if changed := changed_tasks([group[0].task for group in groups], tasks):
        raise UsageError(f"{source.name} was scored against other data than this run will be: {changed}.")
    usable = [group for group in groups if group[0].task.id in wanted and len(group) > 1]
    if not usable:
        raise UsageError(f"{source.name} has no group of two or more episodes on a task of the train split.")
    log.info(f"The first updates use {len(usable)} of {source.name}'s {len(groups)} groups: those on training tasks.")
    return usable, bool(different)
