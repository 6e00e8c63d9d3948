"""What a training step's episodes say about the policy, the teacher and the curriculum."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from ...core.episode import Episode
from ...learning.advantages import group_has_signal
from ...learning.curriculum import Curriculum
from ...reporting.statistics import summarise
from ..evaluation import as_metrics

Groups = Sequence[Sequence[Episode]]


def policy_metrics(groups: Groups) -> dict[str, float]:
    """Sum up the policy's own episodes, and a teacher's apart."""
    own = [[episode for episode in group if not episode.teacher] for group in groups]
    episodes = [episode for group in own for episode in group]
    rewards = [[episode.reward for episode in group if episode.reward is not None] for group in own]
    logprobs = [logprob for episode in episodes for turn in episode.turns for logprob in turn.logprobs]
    metrics = {
        **as_metrics(asdict(summarise(episodes))),
        "entropy": -statistics.fmean(logprobs or [0.0]),
        "reward_std": statistics.fmean([statistics.stdev(values) for values in rewards if values[1:]] or [0.0]),
        "distinct_first_actions": statistics.fmean(len(set(map(_first_action, group)) - {None}) for group in own),
    }
    if taught := [episode for group in groups for episode in group if episode.teacher]:
        figures = as_metrics(asdict(summarise(taught)), "teacher/")
        names = (f"teacher/{name}" for name in ("reward", "success", "errors", "unscored"))
        metrics |= {name: figures[name] for name in names if name in figures}
    return metrics


def level_metrics(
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
