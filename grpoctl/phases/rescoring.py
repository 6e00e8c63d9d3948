"""`rescore`: another run's episodes, copied as they were played and graded again. No model is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.task import SPLITS, Split
from ..learning.advantages import group_has_signal
from ..registry.episodes import EpisodeStore
from ..registry.home import Home
from ..registry.runs import TRAINING_KINDS, Run, get_run
from ..reporting.differences import paired
from ..reporting.statistics import Tally, paired_means
from ..rollout.passes import Pass
from ..session.origins.references import played_in
from ..session.session import HOPELESS_AFTER, Result, Session
from ..session.success_names import check_success_name
from .evaluation import as_metrics, figures_of


def check_source(home: Home, source: Run) -> None:
    if source.status == "running":
        raise UsageError(f"{source.name} is running. Wait for it, or stop it first.")
    if not EpisodeStore(home, source.name).count():
        raise UsageError(f"{source.name} has no episodes to rescore.")


def run_rescore(session: Session) -> Result:
    source = get_run(session.home, session.run.parent or "")
    check_source(session.home, source)
    stored = EpisodeStore(session.home, source.name)
    session.pin(f"the episodes of {source.name}", [stored.count(), source.result])
    session.world.require_reward()
    session.world.playable([task for split in SPLITS for task in stored.tasks(split)], None, stored=True)
    rescorer = Rescorer(session, source)
    check_success_name(session.settings, rescorer.samples())
    for (step, split), places in groupby(stored.places(), lambda place: place[:2]):
        rescorer.grade_pass(step, split, [index for _, _, index in places])
    rescorer.require_a_score()
    return {"source": source.name, **_result(session, source)}


class Rescorer:
    def __init__(self, session: Session, source: Run) -> None:
        self._session, self._source = session, source
        self._stored = EpisodeStore(session.home, source.name)
        self._grading = session.grading(played_in(session.home, source))
        self._total, self._done, self._scored, self._failure = self._stored.count(), 0, 0, ""
        self._failed_in_play = 0
        session.report("Rescoring", 0, self._total)

    def samples(self) -> Iterator[Episode]:
        """One group graded anew and not stored, then every episode as it was played."""
        places = self._stored.places()
        first = [replace(e, graded=e.outcome == "error") for e in self._as_played(*places[0])]
        yield from self._grading.changes(first)
        for place in places:
            yield from self._as_played(*place)

    def grade_pass(self, step: int, split: Split, indices: Sequence[int]) -> None:
        session, tally, with_signal = self._session, Tally(), 0
        session.episodes.reopen_errors(step, split)
        withdrawn = session.successes.withdrawn
        graded = Pass(session.episodes, step, split, self._grading).grade(self._copies(step, split, indices))
        for group in session.successes.settled(graded):
            tally.add([episode for episode in group if not episode.teacher])
            with_signal += group_has_signal(group)
            self._watch(group)
        if session.successes.withdrawn != withdrawn:
            tally = Tally(session.episodes.by_task(split, step))
        training = self._source.played_as in TRAINING_KINDS
        figures = asdict(tally.summary())
        metrics = (
            as_metrics(figures, f"{split}/" if training and split != "train" else "") if figures["episodes"] else {}
        )
        if training and split == "train":
            metrics |= {"groups": len(indices), "groups_with_signal": with_signal}
        session.record(step, metrics, replace=True)

    def require_a_score(self) -> None:
        if self._failure and not self._scored:
            raise RunError(
                f"None of {self._done} episodes could be scored: {self._failure.strip().splitlines()[-1]}\n"
                f"For the traceback: grpoctl show {self._session.run.name} --errors"
            )

    def _watch(self, group: Sequence[Episode]) -> None:
        self._done += len(group)
        self._scored += sum(episode.reward is not None for episode in group)
        self._failure = next((episode.error for episode in group if episode.error), self._failure)
        self._session.report("Rescoring", self._done, self._total)
        if self._done - self._failed_in_play >= HOPELESS_AFTER:
            self.require_a_score()

    def _copies(self, step: int, split: Split, indices: Sequence[int]) -> Iterator[list[Episode]]:
        """What the run has already is left as it is, so a resume grades only the rest."""
        ours, awaits_grade = self._session.episodes, bool(self._grading.functions or self._grading.judge)
        for index in indices:
            played = self._as_played(step, split, index)
            self._failed_in_play += sum(episode.outcome == "error" for episode in played)
            ours.add(*(replace(e, graded=e.outcome == "error" or not awaits_grade) for e in played))
            yield ours.group(step, split, index)

    def _as_played(self, step: int, split: Split, index: int) -> list[Episode]:
        """`train --from-run` stored its first groups with their grades, so those come from the run that played them."""
        members, origin = self._stored.group(step, split, index, as_played=True), self._source.settings["train"]
        if self._source.kind != "train" or not origin["from_run"] or split != "train":
            return members
        collected = EpisodeStore(self._session.home, origin["from_run"])
        twins = collected.read(task_id=members[0].task.id)
        if [twin.messages for twin in twins] != [member.messages for member in members]:
            return members
        played = collected.group(twins[0].step, twins[0].split, twins[0].group, as_played=True)
        return [replace(episode, step=step, split=split, group=index) for episode in played]


def _result(session: Session, source: Run) -> Result:
    """Of a training run: the figures of all its training episodes, and its final test."""
    store, earlier = session.episodes, source.result or {}
    split = "train" if source.played_as in TRAINING_KINDS else store.places()[0][1]
    tasks = store.tasks(split)
    result = {"split": split, **figures_of(tasks, store.by_task(split))} if tasks else {}
    if "test" in earlier:
        steps, tasks = {"start": 0, "test": earlier["checkpoint"]}, store.tasks("test")
        result |= {name: figures_of(tasks, store.by_task("test", step)) for name, step in steps.items()}
        before, after = paired_means(store.read(0, "test"), store.read(steps["test"], "test"), "reward")
        difference = asdict(paired(before, after)) if before.keys() & after.keys() else None
        result |= {"checkpoint": earlier["checkpoint"], "difference": difference}
    return result
