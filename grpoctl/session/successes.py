"""Deciding which of a run's graded episodes succeeded, and warning where the rewards leave that open."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.episode import RAN_OUT, Episode
from ..core.mixture import Name, about_source, key_of, sources_of
from ..core.progress import log
from ..registry.grades import as_played, store_successes, withdraw_successes
from ..rollout.grading.success import Threshold, all_gave_one, one_is_the_top, paying
from .run_log import RunLog

NOTE = "success_withdrawn"
UNDEFINED = "No success is shown, as these rewards do not say what it is. Define it with --success 'NAME>=X'."


class Successes:
    """Those of every source. `rewardless` says, by name, whether nothing gives its episodes a reward."""

    def __init__(self, run_log: RunLog, rewardless: Mapping[Name, bool]) -> None:
        self.of = {name: SourceSuccesses(run_log, name, none) for name, none in rewardless.items()}
        self.rewardless = {name for name, none in rewardless.items() if none}

    @property
    def withdrawn(self) -> set[Name]:
        return {name for name, own in self.of.items() if own.withdrawn}

    @property
    def defined(self) -> bool:
        return all(own.defined for own in self.of.values())

    def settled(self, groups: Iterable[list[Episode]]) -> Iterator[list[Episode]]:
        """The groups of a pass, with their successes decided and stored. Those given before a withdrawal are stale."""
        parts: defaultdict[Name, set[str]] = defaultdict(set)
        for graded in groups:
            group = self.of[source := graded[0].task.source_name].settled(graded)
            parts[source].update(name for e in group if e.reward is not None for name in ("reward", *e.parts))
            yield group
        for source, names in parts.items():
            if names and not self.of[source].defined:
                self.of[source].explain(", ".join(sorted(names)))


class SourceSuccesses:
    """Grading takes every function giving 1 for success, but a function's scale shows only in its values.

    So the first episode that belies it withdraws that claim from the whole source. The run's provenance says whether
    that has happened, and says nothing in a run that release 0.1.0 began, which keeps the rules of that release.
    """

    def __init__(self, run_log: RunLog, source: Name, rewardless: bool) -> None:
        self._run_log, self._home, self._run, self._source = run_log, run_log.home, run_log.name, source
        settings, self._note = sources_of(run_log.settings)[source], key_of(source, NOTE)
        self._rule = Threshold.parse(settings.reward.success) if settings.reward.success else None
        self._specs = paying(settings.reward)
        self._picks_checkpoint = settings.checkpoint.metric_for_best_model == "success"
        self._legacy = self._note not in run_log.run.provenance and run_log.episodes.count() > 0
        self.withdrawn: bool = run_log.run.provenance.get(self._note, False)
        self.defined, self._rewardless = False, rewardless
        self._said: set[str] = set()
        if not self._legacy:
            run_log.note(**{self._note: self.withdrawn})

    def settled(self, graded: list[Episode]) -> list[Episode]:
        group = self.decided(graded, self._run)
        if self._rule or self.withdrawn:
            store_successes(self._home, self._run, group)
        self.defined |= any(episode.success is not None for episode in group)
        if not self._rewardless:
            self._warn_of_none(group)
        return group

    def decided(self, group: list[Episode], run: str) -> list[Episode]:
        """Decide the successes of a group that `run` has stored."""
        if self._rule:
            return list(map(self._rule.applied, group))
        if self._legacy or not self._specs:
            return group
        pairs = list(zip(as_played(self._home, run, group), group, strict=True))
        if not self.withdrawn:
            if all(one_is_the_top(self._specs, *pair) for pair in pairs):
                return group
            withdraw_successes(self._home, self._run, self._source)
            self._run_log.note(**{self._note: True})
            self.withdrawn, self.defined = True, False
        return [e if e.outcome == "error" else replace(e, success=played.success) for played, e in pairs]

    def at_the_top(self, episodes: Sequence[Episode], lowest: float, highest: float) -> bool:
        """Whether nothing is left to gain. Without a success, the top is the best reward yet, if one was worse."""
        scored = [episode for episode in episodes if episode.reward is not None]
        if not scored or (not self._legacy and any(episode.unscored for episode in episodes)):
            return False
        best = highest if lowest < highest and not self._rule else None
        # Five functions can long tie at their best yet while the one that matters gives 0.
        return all(
            e.reward == best and all_gave_one(self._specs, e) if e.success is None else e.success for e in scored
        )

    def _warn_of_none(self, group: Sequence[Episode]) -> None:
        cure = "If None stands for a wrong answer, return 0."
        fate = "learn only by distillation" if self._run_log.settings.distill.share else "are not trained on"
        if ran_out := next((episode for episode in group if episode.unscored and RAN_OUT in episode.info), None):
            self._once(
                RAN_OUT,
                f"An episode of task {ran_out.task.id} is unscored, as its agent gave no reward and its group has "
                f"none. {ran_out.info[RAN_OUT]} To score such episodes, catch that error in the agent and return 0.",
            )
        elif unscored := next((episode for episode in group if episode.unscored), None):
            self._once(
                "unscored",
                f"An episode of task {unscored.task.id} is unscored: every reward function returned None. "
                f"Such episodes are in no mean, and {fate}. {cure}",
            )
        for spec in self._specs:
            if len({spec.name in episode.parts for episode in group if episode.reward is not None}) > 1:
                self._once(
                    spec.name,
                    f"{spec.name} returned None for only some replies to task {group[0].task.id}, "
                    f"and its mean leaves those out. {cure}",
                )

    def explain(self, names: str) -> None:
        if self._rule:
            self._once("rule", f"No episode has {self._rule.name!r} yet, which --success names. They have: {names}.")
            return
        text = f"{UNDEFINED} NAME is one of: {names}."
        if self._picks_checkpoint:
            self._once("rule", f"{text} Without it, no checkpoint is best by success, and the last one ships.")
        else:
            self._once("rule", text, log.info)

    def _once(self, subject: str, text: str, say: Callable[[str], None] = log.warning) -> None:
        if subject not in self._said:
            self._said.add(subject)
            say(about_source(self._source, text))
