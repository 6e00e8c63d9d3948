"""Which of a run's groups go into the report's browser, within a budget, and their advantages."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, zip_longest

from ...core.episode import Episode
from ...learning.advantages import advantages, group_has_signal
from ...registry.episodes import EpisodeStore
from ...registry.home import Home
from ...registry.runs import Run
from ...registry.scans import Outline, bare_episodes, outlines
from ...reporting.diagnosis import TAMPERING_KEYS
from ...reporting.transcripts import Shown, shown_group, shown_tokens
from ...session.tokens import marked_tokens

Place = tuple[int, str, str]
"""A step, a split and a task."""

MEMBERS = 16


def browser_groups(
    home: Home, run: Run, wanted: Sequence[Place], episodes: int, size: int, tokens: bool
) -> tuple[list[Shown], int]:
    """Groups in the order played, within `episodes` and `size` bytes of JSON; and the number of the run's groups."""
    everything = outlines(home, run.name, TAMPERING_KEYS)
    store = EpisodeStore(home, run.name)
    chosen: list[tuple[Outline, list[Episode], Shown]] = []
    kept_for_tokens = size // 3 if tokens else 0
    room = size - kept_for_tokens
    for outline in _by_priority(everything, wanted):
        if not (group := store.group(outline.step, outline.split, outline.group)):
            continue  # A live run has just taken back a failed episode.
        members = _extremes(group, MEMBERS if chosen else min(MEMBERS, episodes))
        if not 0 < len(members) <= episodes:
            break
        shown = shown_group(members, _advantages(home, run, group))
        shown |= {"run": run.name, "size": len(group), "reward": outline.reward}
        if (cost := _size(shown)) > room:
            break
        chosen.append((outline, members, shown))
        room, episodes = room - cost, episodes - len(members)
    if tokens:
        members = [episode for _, group, _ in chosen for episode in group]
        cards = [card for *_, shown in chosen for card in shown["members"]]
        _add_tokens(run, members, cards, room + kept_for_tokens)
    chosen.sort(key=lambda item: (item[0].step, item[0].split != "train", item[0].split, item[0].group))
    return [shown for *_, shown in chosen], len(everything)


def _by_priority(groups: Sequence[Outline], wanted: Sequence[Place]) -> Iterator[Outline]:
    """Yield every group once. The kinds take turns, so that a budget of any size has some of each."""
    by_place = {(group.step, group.split, group.task_id): group for group in groups}
    changed = [by_place[place] for place in wanted if place in by_place]
    main = [group for group in groups if group.split == "train"] or groups
    ranked = sorted((group for group in main if group.reward is not None), key=lambda group: group.reward or 0.0)
    kinds = (
        changed[::2],
        changed[1::2],
        _spread(main),
        _spread([group for group in groups if group.flagged]),
        _spread([group for group in groups if group.errors]),
        ranked[:5],
        ranked[:-6:-1],
    )
    seen = set()
    for group in chain(chain.from_iterable(zip_longest(*kinds)), _spread(groups)):
        if group and group not in seen:
            seen.add(group)
            yield group


def _spread(groups: Sequence[Outline]) -> Iterator[Outline]:
    """Yield the last and the first, then others at ever finer strides, so that any number covers the whole run."""
    yield from groups[-1:]
    yield from groups[:1]
    for power in reversed(range(len(groups).bit_length())):
        yield from groups[2**power :: 2 ** (power + 1)]


def _extremes(group: Sequence[Episode], count: int) -> list[Episode]:
    """At most `count` members: the errors and the worst, and the best."""
    if len(group) <= count:
        return list(group)
    ranked = sorted(group, key=lambda episode: (episode.reward is not None, episode.reward or 0.0))
    return sorted([*ranked[: count // 2], *ranked[len(ranked) - (count + 1) // 2 :]], key=lambda e: e.sample)


def _advantages(home: Home, run: Run, group: Sequence[Episode]) -> dict[int, float]:
    """The advantages that the update used, by sample."""
    first = group[0]
    if first.split == "train" and (stored := EpisodeStore(home, run.name).advantages(first.step)):
        return {sample: value for (index, sample), value in stored.items() if index == first.group}
    return _computed_advantages(home, run, group)


def _computed_advantages(home: Home, run: Run, group: Sequence[Episode]) -> dict[int, float]:
    """The advantages of a step that release 0.1.0 made, or those that a group would get where no update used it."""
    first, grpo = group[0], run.settings["grpo"]
    batch: Sequence[Sequence[Episode]] = [group]
    if run.played_as == "train" and first.split == "train" and grpo["scale_rewards"] == "batch":
        others = _batch(bare_episodes(home, run.name, (first.step, "train")), run.settings["train"]["groups_per_step"])
        batch = [group, *(other for other in others if other[0].group != first.group)]
    scored = [[e for e in members if e.graded and e.reward is not None] for members in batch]
    if len(scored[0]) < 2:
        return {}
    rewards = [[episode.reward or 0.0 for episode in members] for members in scored if len(members) > 1]
    values = advantages(rewards, grpo["advantage"], grpo["scale_rewards"])[0]
    return {episode.sample: value for episode, value in zip(scored[0], values, strict=True)}


def _batch(episodes: Sequence[Episode], size: int) -> list[list[Episode]]:
    """The groups of a step that were in its update: refills took the place of those that tied."""
    played = [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]
    kept, refills = played[:size], played[size:]
    while refills and len(useful := [group for group in kept if group_has_signal(group)]) < size:
        kept, refills = useful + refills[: size - len(useful)], refills[size - len(useful) :]
    return kept


def _add_tokens(run: Run, episodes: Sequence[Episode], members: Sequence[Shown], room: int) -> None:
    masking = run.settings["grpo"]["mask_truncated_completions"]
    for episode, member, spans in zip(episodes, members, marked_tokens(run, episodes), strict=True):
        if spans and (cost := _size(shown := shown_tokens(spans))) <= room:
            in_update = run.played_as == "train" and episode.split == "train" and member["advantage"] is not None
            member |= {"tokens": shown, "trained": in_update and not (masking and episode.outcome != "finished")}
            room -= cost


def _size(shown: object) -> int:
    """A value's size in the page, where each of HTML's special characters takes an escape."""
    text = json.dumps(shown)
    return len(text) + 5 * sum(map(text.count, "<>&'"))
