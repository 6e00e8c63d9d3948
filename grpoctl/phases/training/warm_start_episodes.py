"""`--from-run` for `sft` and `dpo`: which of a run's stored episodes to learn from."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

from ...core.episode import LOWEST, Episode, source_of
from ...core.errors import UsageError
from ...core.layers import parse
from ...core.mixture import by_source, naming
from ...core.progress import log
from ...learning.advantages import has_signal
from ...registry.episodes import EpisodeStore
from ...registry.runs import TRAINING_KINDS, Run, get_run
from ...session.data.warm_start_tokens import Demonstration
from ...session.run_log import RunLog

Groups = list[list[Episode]]
Sides = tuple[Episode, ...]


def from_run(run_log: RunLog, name: str) -> list[Demonstration]:
    source = get_run(run_log.home, name)
    if source.status != "done":
        raise UsageError(f"{name} is {source.status}. Finish it first: grpoctl resume {name}")
    stored = EpisodeStore(run_log.home, name).read(split="train" if source.played_as in TRAINING_KINDS else None)
    scored = [episode for episode in stored if episode.graded and episode.reward is not None]
    if not scored:
        raise UsageError(f"{name} has no scored episodes to learn from. Make some with `grpoctl collect`.")
    if any(episode.turns for episode in scored) and _tokenizer(source) != _tokenizer(run_log.run):
        log.info(f"{name} was played with another tokenizer or chat template, so its text is encoded anew.")
        scored = [replace(episode, turns=()) for episode in scored]
    if run_log.settings.rollout.system != parse(source.settings).rollout.system:
        log.warning(f"The episodes of {name} keep the prompts that they were played with. --system is for evaluation.")
    groups = [list(group) for _, group in groupby(scored, lambda episode: (episode.step, episode.group))]
    floor = run_log.settings.warm_start.min_reward
    choose = partial(_pairs, name=name) if run_log.run.kind == "dpo" else partial(_best, name=name, min_reward=floor)
    chosen = _of_each_source(source, groups, choose) if source.weights else choose(groups)
    return [Demonstration(f"task {sides[0].task.source or sides[0].task.id}", sides) for sides in chosen]


def _of_each_source(run: Run, groups: Groups, choose: Callable[[Groups], list[Sides]]) -> list[Sides]:
    """Choose within each source of a mixture, as its rewards are on a scale of their own."""
    chosen: list[Sides] = []
    for name, own in by_source(groups, source_of).items():
        with naming(name):
            if not run.weights[name or ""]:
                log.info("It has the weight 0, so none of its episodes are learnt from.")
                continue
            try:
                chosen += choose(own)
            except UsageError as nothing:
                log.warning(f"It gives no example. {nothing}")
    if not chosen:
        raise UsageError(f"No source of {run.name} gives an example to learn from.")
    log.info("Each example counts once: the sources' weights do not apply to a warm start.")
    return chosen


def _tokenizer(run: Run) -> tuple[str | None, str | None]:
    return run.provenance.get("pins", {}).get("tokenizer"), run.hashes.get("chat_template_file")


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0


def _pairs(groups: Groups, name: str) -> list[Sides]:
    untied = [group for group in groups if len(group) > 1 and has_signal(list(map(_reward, group)))]
    if not untied:
        raise UsageError(
            f"The rewards tie in all {len(groups)} groups of {name}, so no episode is preferred to another. "
            f"Collect with a higher --temperature or --num-generations, or use `grpoctl sft --from-run {name}`."
        )
    log.info(f"{len(untied)} of the {len(groups)} groups of {name} do not tie: each gives its best and worst episode.")
    return [(max(group, key=_reward), min(group, key=_reward)) for group in untied]


def _best(groups: Groups, name: str, min_reward: float | None) -> list[Sides]:
    """The distinct episodes at the top of their group, if they are also good by the standard of the whole run."""
    groups = [[episode for episode in group if LOWEST not in episode.info] for group in groups]
    episodes = [episode for group in groups for episode in group]
    rewards = list(map(_reward, episodes))
    if min_reward is None and any(episode.success for episode in episodes):
        standard, good = "succeeded", [[e for e in group if e.success] for group in groups]
    else:
        if min_reward is None and not has_signal(rewards) and any(e.success is False for e in episodes):
            raise UsageError(
                f"No episode of {name} succeeded, and all have the reward {rewards[0]:g}, so none is worth imitating. "
                "Collect with --policy expert or a stronger model."
            )
        floor = statistics.mean(rewards) if min_reward is None else min_reward
        standard, good = f"scored {floor:.3g} or more", [[e for e in group if _reward(e) >= floor] for group in groups]
    best: list[Sides] = []
    for group in filter(None, good):
        top = max(map(_reward, group))
        best += [(e,) for e in {repr(e.messages): e for e in group if _reward(e) == top}.values()]
    if not best:
        raise UsageError(f"No episode of {name} {standard}: its best is {max(rewards):g}. Lower warm_start.min_reward.")
    log.info(f"{len(best)} distinct episodes of the {len(episodes)} in {name} {standard} and lead their group.")
    return best
