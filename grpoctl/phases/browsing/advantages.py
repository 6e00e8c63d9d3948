"""The advantages that the page shows beside a group's rewards."""

from collections.abc import Sequence
from itertools import groupby

from ...core.episode import Episode
from ...learning.advantages import advantages, group_has_signal
from ...registry.episodes import EpisodeStore
from ...registry.groups import Outline
from ...registry.home import Home
from ...registry.runs import Run
from ...registry.scans import bare_episodes


def advantages_of(home: Home, run: Run, group: Outline) -> dict[int, float]:
    """The advantages that the update used, by sample."""
    store = EpisodeStore(home, run.name)
    if run.played_as == "train" and group.split == "train" and (stored := store.advantages(group.step)):
        return {sample: value for (index, sample), value in stored.items() if index == group.group}
    return _computed(home, run, group, store.group(group.step, group.split, group.group))


def _computed(home: Home, run: Run, group: Outline, members: Sequence[Episode]) -> dict[int, float]:
    """The advantages of a step that release 0.1.0 made, or those that a group would get where no update used it."""
    grpo = run.settings["grpo"]
    batch: Sequence[Sequence[Episode]] = [members]
    if run.played_as == "train" and group.split == "train" and grpo["scale_rewards"] == "batch":
        others = _batch(bare_episodes(home, run.name, (group.step, "train")), run.settings["train"]["groups_per_step"])
        batch = [members, *(other for other in others if other[0].group != group.group)]
    scored = [[e for e in each if e.graded and e.reward is not None] for each in batch]
    if len(scored[0]) < 2:
        return {}
    rewards = [[episode.reward or 0.0 for episode in each] for each in scored if len(each) > 1]
    values = advantages(rewards, grpo["advantage"], grpo["scale_rewards"])[0]
    return {episode.sample: value for episode, value in zip(scored[0], values, strict=True)}


def _batch(episodes: Sequence[Episode], size: int) -> list[list[Episode]]:
    """The groups of a step that were in its update: refills took the place of those that tied."""
    played = [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]
    kept, refills = played[:size], played[size:]
    while refills and len(useful := [group for group in kept if group_has_signal(group)]) < size:
        kept, refills = useful + refills[: size - len(useful)], refills[size - len(useful) :]
    return kept
