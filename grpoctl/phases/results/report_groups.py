"""Which of a run's episodes a report holds, within a budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TypeVar

from ...core.episode import Episode
from ...core.task import SPLITS
from ...registry.episodes import EpisodeStore
from ...registry.filters import Filter
from ...registry.groups import Outline, count_episodes, grades, outlines
from ...registry.home import Home
from ...registry.runs import Run
from ...reporting.page import Shown, embedded
from ...reporting.transcripts import Limits, shown_tokens
from ...session.tokens import marked_tokens
from ..browsing.groups import opened_group

T = TypeVar("T")
Place = tuple[int, str, str]
"""A step, a split and a task."""

MEMBERS = 16
LIMITS = Limits(text=6000, episode=24_000, pieces=60)
FAILURES_SHARE = 0.75
"""Of the room, where not all failures fit. Those of training then come with the rest of their groups."""


@dataclass(frozen=True)
class Held:
    episodes: list[Episode]
    shown: Shown
    size: int


class Budget:
    """The groups that a report holds so far, some with only a few of their members, and the room that is left."""

    def __init__(self, home: Home, run: Run, episodes: int, size: int) -> None:
        self._home, self._run = home, run
        self.episodes, self.size = episodes, size
        self.groups = {_key(group): group for group in outlines(home, run.name, Filter())}
        self.held: dict[Outline, Held] = {}

    def take(self, picks: Iterable[tuple[Outline, Filter]], share: float = 1.0) -> None:
        """Add the members that each filter picks of its group, until `share` of the room that is left is used."""
        spare_episodes, spare_size = int(self.episodes * (1 - share)), self.size * (1 - share)
        for found, wanted in picks:
            if self.episodes <= spare_episodes or self.size <= spare_size:
                return
            if (group := self.groups.get(_key(found))) and not self._add(group, wanted, self.episodes - spare_episodes):
                return

    def _add(self, group: Outline, wanted: Filter, most: int) -> bool:
        home, run, before = self._home, self._run, self.held.get(group, Held([], {}, 0))
        had = {episode.sample for episode in before.episodes}
        others = [each for each in grades(home, run.name, group, wanted) if each["matching"]]
        if wanted == Filter():
            others = _extremes(others, MEMBERS)
        new = [each["sample"] for each in others if each["sample"] not in had][:most]
        stored = EpisodeStore(home, run.name).group(*_key(group)) if new else []
        if not (episodes := [episode for episode in stored if episode.sample in had.union(new)]):
            return True
        shown = opened_group(home, run, group, episodes, Filter(), LIMITS)
        if (size := len(embedded(shown))) - before.size > self.size:
            return False
        self.held[group] = Held(episodes, shown, size)
        self.episodes, self.size = self.episodes - len(new), self.size - size + before.size
        return True


def held_groups(home: Home, run: Run, wanted: Sequence[Place], episodes: int, size: int, tokens: bool) -> list[Shown]:
    """Groups in the order played, within `episodes` and `size` bytes of JSON. What went wrong is taken first."""

    def having(picked: Filter, whole: bool = False) -> Iterator[tuple[Outline, Filter]]:
        return ((group, Filter() if whole else picked) for group in _spread(outlines(home, run.name, picked)))

    kept_for_tokens = size // 3 if tokens else 0
    budget = Budget(home, run, episodes, size - kept_for_tokens)
    budget.take(in_turn(having(Filter(mark="tampering")), *(having(Filter(split=s, errors=True)) for s in SPLITS)))
    fit = count_episodes(home, run.name, Filter(mark="failure")) <= episodes
    failures = (having(Filter(split=s, mark="failure"), whole=s == "train" and not fit) for s in reversed(SPLITS))
    budget.take(in_turn(*failures), 1.0 if fit else FAILURES_SHARE)
    budget.take((group, Filter()) for group in _by_interest(list(budget.groups.values()), wanted))
    if tokens:
        _add_tokens(run, list(budget.held.values()), budget.size + kept_for_tokens)
    return [budget.held[group].shown for group in budget.groups.values() if group in budget.held]


def _key(group: Outline) -> tuple[int, str, int]:
    return group.step, group.split, group.group


def in_turn(*kinds: Iterable[T]) -> Iterator[T]:
    """One of each kind after the other, so that a budget of any size has some of each."""
    return filter(None, chain.from_iterable(zip_longest(*kinds)))


def _by_interest(groups: Sequence[Outline], wanted: Sequence[Place]) -> Iterator[Outline]:
    """Yield every group, beginning with the tasks that changed, a spread over the run, the worst and the best."""
    by_place = {(group.step, group.split, group.task): group for group in groups}
    changed = [by_place[place] for place in wanted if place in by_place]
    main = [group for group in groups if group.split == "train"] or groups
    ranked = sorted((group for group in main if group.reward is not None), key=lambda group: group.reward or 0.0)
    return chain(in_turn(changed[::2], changed[1::2], _spread(main), ranked[:5], ranked[:-6:-1]), _spread(groups))


def _spread(groups: Sequence[Outline]) -> Iterator[Outline]:
    """Yield the last and the first, then others at ever finer strides, so that any number covers the whole run."""
    yield from groups[-1:]
    yield from groups[:1]
    for power in reversed(range(len(groups).bit_length())):
        yield from groups[2**power :: 2 ** (power + 1)]


def _extremes(members: Sequence[Shown], count: int) -> list[Shown]:
    """At most `count` members: the worst, the best, the next worst and so on."""
    ranked = sorted(members, key=lambda member: (member["reward"] is not None, member["reward"] or 0.0))
    return list(in_turn(ranked, reversed(ranked)))[: min(count, len(ranked))]


def _add_tokens(run: Run, groups: Sequence[Held], room: int) -> None:
    members = [member for group in groups for member in group.shown["members"]]
    for member, spans in zip(members, marked_tokens(run, [e for group in groups for e in group.episodes]), strict=True):
        if spans and (cost := len(embedded(shown := shown_tokens(spans, LIMITS)))) <= room:
            member["tokens"], room = shown, room - cost
