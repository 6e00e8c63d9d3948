"""Pairing two policies' episodes by task, for both `compare` and `report`."""

from dataclasses import asdict, dataclass
from typing import Any

from ...core.episode import Episode
from ...registry.episodes import EpisodeStore, Filter
from ...registry.home import Home
from ...registry.runs import Run
from ...reporting.differences import ALPHA, paired
from ...reporting.statistics import paired_means
from ...session.origins import conditions
from ...session.origins.references import played_in
from ...session.origins.seen import PROMPT, prompt_key, trained_on


@dataclass(frozen=True)
class Side:
    """The episodes of one pass that stand for a policy. `caveat` says why they are not final."""

    label: str
    run: Run
    episodes: list[Episode]
    mean_tokens: float | None = None
    caveat: str | None = None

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
    """B against A, on the `shared` tasks that both scored. `difference` is None where there are none."""

    a: Side
    b: Side
    means: tuple[dict[str, float], dict[str, float]]
    shared: set[str]
    difference: dict[str, Any] | None
    mismatch: str = ""
    unshared_tasks: int = 0
    seen_in_training: frozenset[str] = frozenset()
    same_policy: bool = False


def pair_up(home: Home, a: Side, b: Side, metric: str = "reward") -> Pair:
    """Compare two sides task by task, and find what would make that unfair."""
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


def mismatch(a: Side, b: Side, metric: str = "reward") -> str:
    """Say how the sides were played or scored differently. Empty where they were not."""
    settings = (conditions.reward_conditions(side.run) | conditions.sampling_conditions(side.run) for side in (a, b))
    rules = success_mismatch(a, b) if counts_successes(metric) else ""
    tasks = ({episode.task.id: episode.task for episode in side.episodes}.values() for side in (a, b))
    return "; ".join(filter(None, [conditions.differences(*settings), rules, conditions.changed_tasks(*tasks)]))


def success_mismatch(a: Side, b: Side) -> str:
    return conditions.differences(*({"--success": conditions.success_rule(side.run)} for side in (a, b)))


def counts_successes(metric: str) -> bool:
    return metric == "success" or metric.startswith("pass@")


def holm(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Apply Holm's correction in place, since among many comparisons one would look significant by chance."""
    adjusted = 0.0
    for rank, result in enumerate(sorted(results, key=lambda result: result["p_value"])):
        adjusted = max(adjusted, min(1.0, (len(results) - rank) * result["p_value"]))
        result |= {"p_value": adjusted, "verdict": result["verdict"] if adjusted < ALPHA else "unclear"}
    return results


def _seen_in_training(home: Home, side: Side) -> set[str]:
    """The side's tasks that its policy trained on, by their id or by their prompt."""
    keys = trained_on(home, played_in(home, side.run), at_start=not side.step)
    seen = keys.intersection(side.task_ids)
    if any(key.startswith(PROMPT) for key in keys):
        system = side.run.settings["rollout"].get("system")
        stored = EpisodeStore(home, side.run.name).find(Filter(side.step, side.split))
        seen |= {e.task.id for e in stored if prompt_key(e.messages[: e.prompt_messages], system) in keys}
    return seen
