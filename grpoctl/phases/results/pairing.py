"""Pairing two policies' episodes by task, for both `compare` and `report`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.mixture import Name, about_source, by_source, key_of
from ...core.progress import log
from ...registry.episodes import EpisodeStore
from ...registry.filters import Filter
from ...registry.home import Home
from ...registry.legacy import describe
from ...registry.runs import Run
from ...reporting.differences import paired
from ...reporting.slices import slices
from ...reporting.statistics import paired_means, summarise
from ...reporting.verdicts import Change, Means, holm, mixed_change
from ...reporting.weighting import Figures, combined
from ...session.origins import conditions
from ...session.origins.references import played_in
from ...session.origins.seen import PROMPT, prompt_key, trained_on


@dataclass(frozen=True)
class Side:
    """The episodes of one pass that stand for a policy. `caveat` says why they are not final.

    With `source`, they are one source's of a mixture, and look like those of a plain run.
    """

    label: str
    run: Run
    episodes: list[Episode]
    mean_tokens: float | None = None
    caveat: str | None = None
    source: str | None = None

    @property
    def by_source(self) -> dict[str, "Side"]:
        """The sources of a mixture that have episodes here."""
        played = by_source(self.episodes, lambda episode: episode.task.source_name)
        own = {name: [replace(e, task=e.task.own) for e in played[name]] for name in self.run.weights if name in played}
        return {name: Side(self.label, self.run.for_source(name), own[name], None, self.caveat, name) for name in own}

    @property
    def task_ids(self) -> list[str]:
        return list(dict.fromkeys(episode.task.id for episode in self.episodes))

    @property
    def step(self) -> int:
        return self.episodes[0].step

    @property
    def split(self) -> str:
        return self.episodes[0].split


@dataclass(frozen=True)
class Pair:
    """B against A, on the `shared` tasks that both scored. `difference` is None where there are none.

    Of two mixtures, `difference` is that of the weighted mean, and the rest is gathered from the pairs `by_source`.
    """

    a: Side
    b: Side
    means: Means
    shared: set[str]
    difference: Change | None
    mismatch: str = ""
    unshared_tasks: int = 0
    seen_in_training: frozenset[str] = frozenset()
    same_policy: bool = False
    by_source: dict[str, "Pair"] = field(default_factory=dict)

    @property
    def unshared_sources(self) -> list[str]:
        """The sources of two mixtures that have no part in `difference`."""
        return [name for name in self.a.run.weights | self.b.run.weights if name not in self.by_source]


def pair_up(home: Home, a: Side, b: Side, metric: str = "reward") -> Pair:
    """Compare two sides task by task, and find what would make that unfair."""
    a, b = narrowed(a, b), narrowed(b, a)
    if a.run.weights and b.run.weights:
        return _pair_of_mixtures(home, a, b, metric)
    means = paired_means(a.episodes, b.episodes, metric)
    if not (shared := means[0].keys() & means[1].keys()):
        return Pair(a, b, means, shared, None)
    return Pair(
        a,
        b,
        means,
        shared,
        difference=asdict(paired(*means)),
        mismatch=mismatch(a, b, metric),
        unshared_tasks=len({*a.task_ids, *b.task_ids} - shared),
        seen_in_training=frozenset(shared & (_seen_in_training(home, a) | _seen_in_training(home, b))),
        same_policy=conditions.policy_of(home, a.run, a.step) == conditions.policy_of(home, b.run, b.step),
    )


def narrowed(side: Side, other: Side) -> Side:
    """Against a plain run, a mixture stands for its source that is most like that run, if one has its tasks."""
    if other.run.weights or not side.run.weights:
        return side
    tasks = set(other.task_ids)
    rewards = conditions.reward_conditions(other.run)
    sharing = [source for source in side.by_source.values() if tasks.intersection(source.task_ids)]
    # Ids such as seed-1 recur in every generator, so only the environment tells whose they are.
    code = describe("env_code")
    alike = [source for source in sharing if conditions.reward_conditions(source.run)[code] == rewards[code]]
    return min(alike, key=lambda source: len(mismatch(source, other)), default=side)


def _pair_of_mixtures(home: Home, a: Side, b: Side, metric: str) -> Pair:
    """Pair the sources of the same name. They count by B's weights."""
    pairs, lacking = {}, {}
    for name, sides in _same_sources(a, b).items():
        try:
            pairs[name] = pair_up(home, *sides, metric)
        except UsageError as error:  # A reward part, or success, may be another source's alone.
            lacking[name] = error
    if lacking and not pairs:
        raise next(iter(lacking.values()))
    for name, reason in lacking.items():
        log.warning(about_source(name, f"Left out of this comparison. {reason}"))
    if not (pairs := {name: pair for name, pair in pairs.items() if pair.difference}):
        return Pair(a, b, ({}, {}), set(), None)
    change = mixed_change({name: pair.means for name, pair in pairs.items()}, b.run.weights)
    first, second = (
        {key_of(name, task): mean for name, pair in pairs.items() for task, mean in pair.means[side].items()}
        for side in (0, 1)
    )
    shared = first.keys() & second.keys()
    return Pair(
        a,
        b,
        (first, second),
        shared,
        difference=change,
        mismatch=mismatch(a, b, metric),
        unshared_tasks=len({*a.task_ids, *b.task_ids} - shared),
        seen_in_training=frozenset(
            key_of(name, task) for name, pair in pairs.items() for task in pair.seen_in_training
        ),
        same_policy=all(pair.same_policy for pair in pairs.values()),
        by_source={name: replace(pair, difference=change["by_source"][name]) for name, pair in pairs.items()},
    )


def _same_sources(a: Side, b: Side) -> dict[str, tuple[Side, Side]]:
    first = a.by_source
    return {name: (first[name], second) for name, second in b.by_source.items() if name in first}


def mismatch(a: Side, b: Side, metric: str = "reward") -> str:
    """Say how the sides were played or scored differently. Empty where they were not."""
    if a.run.weights and b.run.weights:
        found = {name: mismatch(*sides, metric) for name, sides in _same_sources(a, b).items()}
        return "; ".join(f"in {name}, {text}" for name, text in found.items() if text)
    settings = (conditions.reward_conditions(side.run) | conditions.sampling_conditions(side.run) for side in (a, b))
    rules = success_mismatch(a, b) if counts_successes(metric) else ""
    tasks = ({episode.task.id: episode.task for episode in side.episodes}.values() for side in (a, b))
    return "; ".join(filter(None, [conditions.differences(*settings), rules, conditions.changed_tasks(*tasks)]))


def success_mismatch(a: Side, b: Side) -> str:
    return conditions.differences(*({"--success": conditions.success_rule(side.run)} for side in (a, b)))


def counts_successes(metric: str) -> bool:
    return metric == "success" or metric.startswith("pass@")


def by_slice(pair: Pair) -> dict[str, Any]:
    """The difference in each scenario and level, with p-values corrected for the number of those.

    A mixture has none of its own, as each source means something else by them.
    """
    shared = {e.task.id: e.task for e in pair.a.episodes if e.task.id in pair.shared and not pair.by_source}
    result = {}
    for key, named in slices(shared.values()).items():
        pairs = [[{task: means[task] for task in ids} for means in pair.means] for ids in named.values()]
        result[key] = dict(zip(named, holm([asdict(paired(x, y)) for x, y in pairs]), strict=True))
    return result


def figures(side: Side, weights: Mapping[str, float] | None = None) -> Figures:
    """A side's summary. A mixture's has each source's `by_source`, and means by `weights`, or else by its own."""
    parts: dict[Name, Figures] = {name: asdict(summarise(source.episodes)) for name, source in side.by_source.items()}
    return combined(parts, weights or side.run.weights) if parts else asdict(summarise(side.episodes))


def _seen_in_training(home: Home, side: Side) -> set[str]:
    """The side's tasks that its policy trained on, by their id or by their prompt."""
    keys = trained_on(home, played_in(home, side.run), at_start=not side.step)
    seen = keys.intersection(side.task_ids)
    if any(key.startswith(PROMPT) for key in keys):
        system = side.run.settings["rollout"].get("system")
        stored = EpisodeStore(home, side.run.name).find(Filter(side.step, side.split, source=side.source))
        seen |= {e.task.own.id for e in stored if prompt_key(e.messages[: e.prompt_messages], system) in keys}
    return seen
