"""What a training step's episodes say about the policy, the teacher and the curriculum."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ...core.episode import Episode, source_of
from ...core.mixture import Name, by_source, metric_prefix
from ...learning.advantages import group_has_signal
from ...learning.curriculum import Curriculum
from ...reporting.statistics import summarise
from ...reporting.weighting import combined
from ...session.states import Position
from ..evaluation import as_metrics
from .drawing import Drawing, Shares

Groups = Sequence[Sequence[Episode]]


def policy_metrics(groups: Groups, weights: Mapping[str, float]) -> dict[str, float]:
    """Sum up the policy's own episodes, and a teacher's apart: those of each source, and all together."""
    sources = by_source(groups, source_of)

    def summaries(teacher: bool) -> dict[Name, dict[str, Any]]:
        played = {name: [e for group in own for e in group if e.teacher == teacher] for name, own in sources.items()}
        return {name: asdict(summarise(episodes)) for name, episodes in played.items() if episodes}

    metrics = as_metrics(combined(summaries(teacher=False), weights))
    for name, own in (sources | {None: groups}).items():
        metrics |= {metric_prefix(name) + key: value for key, value in _variety(own).items()}
    if taught := summaries(teacher=True):
        wanted = tuple(f"teacher/{name}" for name in ("reward", "success", "errors", "unscored"))
        figures = as_metrics(combined(taught, weights), "teacher/")
        metrics |= {name: value for name, value in figures.items() if name.endswith(wanted)}
    return metrics


def signal_metrics(groups: Groups) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, own in (by_source(groups, source_of) | {None: groups}).items():
        prefix = metric_prefix(name)
        metrics |= {f"{prefix}groups": len(own), f"{prefix}groups_with_signal": sum(map(group_has_signal, own))}
    return metrics


def _variety(groups: Groups) -> dict[str, float]:
    own = [[episode for episode in group if not episode.teacher] for group in groups]
    rewards = [[episode.reward for episode in group if episode.reward is not None] for group in own]
    logprobs = [logprob for group in own for episode in group for turn in episode.turns for logprob in turn.logprobs]
    return {
        "entropy": -statistics.fmean(logprobs or [0.0]),
        "reward_std": statistics.fmean([statistics.stdev(values) for values in rewards if values[1:]] or [0.0]),
        "distinct_first_actions": statistics.fmean(len(set(map(_first_action, group)) - {None}) for group in own),
    }


def curriculum_metrics(drawing: Drawing, shares: Shares, at: Position, groups: Groups) -> dict[str, float]:
    return {
        metric_prefix(name) + key: value
        for name, own in by_source(groups, source_of).items()
        for key, value in _levels(drawing.curricula[name], shares[name], at.of(name).drawn, own).items()
    }


def _levels(
    curriculum: Curriculum, shares: Sequence[float], drawn: Mapping[str, int], groups: Groups
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for (level, pool), share in zip(curriculum.pools.items(), shares, strict=True):
        played = [group for group in groups if curriculum.level_of[group[0].task.id] == level]
        figures = {
            "share": share,
            "coverage": min(drawn.get(level, 0) / len(pool), 1.0),
            "groups": len(played),
            "groups_with_signal": sum(map(group_has_signal, played)),
        }
        metrics |= {f"level/{level}/{name}": value for name, value in figures.items()}
    return metrics if curriculum.active else {"coverage": metrics["level/all/coverage"]}


def _first_action(episode: Episode) -> str | None:
    replies = (m.text for m in episode.messages[episode.prompt_messages :] if m.role == "assistant")
    return next((" ".join(reply.split()) for reply in replies), None)
