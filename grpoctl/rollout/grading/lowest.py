"""Scoring an agent that ran out of turns or context and gave no reward, so that running on never pays."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.episode import LOWEST, RAN_OUT, Episode


def awaits_lowest(episode: Episode) -> bool:
    return RAN_OUT in episode.info and episode.reward is None and episode.outcome != "error"


def with_lowest_share(played: Sequence[Episode]) -> list[Episode]:
    """Before grading: the number that it did not return counts as 0, or as the others' lowest if that is less."""
    lowest = min((episode.reward or 0.0 for episode in played), default=0.0)
    return [replace(e, reward=lowest) if lowest < 0 and awaits_lowest(e) else e for e in played]


def with_lowest(graded: Sequence[Episode], group: Sequence[Episode]) -> list[Episode]:
    """After grading: one that still has no reward gets the lowest in its `group`, and is no success."""
    scored = [episode for episode in group if episode.reward is not None]
    if not scored:
        return list(graded)
    lowest = min(episode.reward or 0.0 for episode in scored)
    success = False if any(episode.success is not None for episode in scored) else None
    return [
        replace(e, reward=lowest, success=success, info={**e.info, LOWEST: True}) if awaits_lowest(e) else e
        for e in graded
    ]
