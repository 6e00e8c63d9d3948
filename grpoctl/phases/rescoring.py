"""`rescore`: another run's episodes, copied as they were played and graded again. No model is loaded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from ..core.episode import Episode, source_of
from ..core.errors import UsageError, unknown
from ..core.layers import Layer, as_source, build, changed, flatten, of_source, parse, source_names, within, without
from ..core.mixture import Name, metric_prefix, naming
from ..core.settings import SOURCE_SECTIONS, Settings
from ..core.source_entries import MIX
from ..core.task import SPLITS, Split
from ..inputs.code.plugins import parse_reward
from ..learning.advantages import group_has_signal
from ..registry.episodes import EpisodeStore
from ..registry.home import Home
from ..registry.runs import TRAINING_KINDS, Run, get_run
from ..registry.sweeps import refuse_sweep
from ..reporting.statistics import Tally
from ..reporting.weighting import combined
from ..rollout.grading.judge import SCORE
from ..rollout.grading.success import carried_over
from ..rollout.passes import Grading, Pass
from ..session.origins.references import played_in
from ..session.rollouts import HOPELESS_AFTER, ScoreCount
from ..session.run_log import RunLog
from ..session.session import Result, Session
from ..session.settings.paths import absolute_reward
from ..session.settings.remote import settled_judge
from ..session.success_names import check_success_name
from ..session.successes import Successes
from .evaluation import as_metrics, difference_on_test, figures_of

GRADING = (
    *("reward.functions", "reward.args", "reward.timeout", "reward.workers", "reward.success"),
    *("judge", "api", "sandbox", "rollout.retries"),
)
OF_A_SOURCE = ("reward.functions", "reward.args", "reward.success", "judge")


def rescore_settings(source: Run, asked: Mapping[str, Any]) -> Settings:
    """Lay `asked` over the source's settings. Naming a reward or a judge sets aside both of the source's."""
    given = flatten(asked)
    return _of_a_mixture(source, given) if source.weights else _of_one(source, given)


def _of_a_mixture(source: Run, given: Layer) -> Settings:
    if unnamed := within(given, *OF_A_SOURCE):
        raise UsageError(
            f"Each source of {source.name} has its own {min(unnamed)}. "
            f"Name the one to change: --set mix.{next(iter(source.weights))}.{min(unnamed)}=..."
        )
    for name in sorted(set(source_names(given)) - source.weights.keys()):
        raise unknown("source", name, source.weights)
    _require_grading(within(given, *(f"{MIX}.{name}.weight" for name in source.weights)))
    shared = without(given, MIX)
    layer = without(flatten(_of_one(source, shared).model_dump()), MIX)
    for name, weight in source.weights.items():
        with naming(name):
            own = flatten(_of_one(source.for_source(name), shared | of_source(given, name)).model_dump())
        layer |= as_source(name, {"weight": weight} | within(own, *SOURCE_SECTIONS))
    return build(layer)


def _require_grading(given: Layer) -> None:
    if others := without(given, *GRADING, "run.report_to"):
        raise UsageError(f"rescore plays nothing, so it cannot change {min(others)}. It takes: {', '.join(GRADING)}.")


def _of_one(source: Run, given: Layer) -> Settings:
    _require_grading(given)
    kept = without(flatten(source.given_settings), "teacher", "distill", "ray", "reward.shuffle", "run.report_to")
    specs = build(given).reward.functions
    if "reward.functions" in given or given.get("judge.model"):
        arguments = within(kept, *(f"reward.args.{parse_reward(spec).name}" for spec in specs))
        kept = without(kept, "reward.functions", "reward.args", "judge") | arguments
        given["reward.functions"] = list(map(absolute_reward, specs))
        if kept.get("reward.success") and "reward.success" not in given:
            before = _graders(flatten(source.settings))
            kept["reward.success"] = carried_over(kept["reward.success"], before, _graders(given))
    settings = build(kept | given | {"model.device": "cpu"} | _weights(source))
    return changed(settings, settled_judge(settings))


def _graders(layer: Layer) -> list[str]:
    return [*layer["reward.functions"], *([SCORE] if layer.get("judge.model") else [])]


def _weights(source: Run) -> Layer:
    """Name the source's weights, so that the rescore means the same ones as a REF."""
    if source.kind not in TRAINING_KINDS:
        return {}
    return {"model.adapter": f"{source.name}@{source.result['checkpoint']}" if source.result else source.name}


def check_source(home: Home, source: Run) -> None:
    refuse_sweep(source)
    if source.status == "running":
        raise UsageError(f"{source.name} is running. Wait for it, or stop it first.")
    if not EpisodeStore(home, source.name).count():
        raise UsageError(f"{source.name} has no episodes to rescore.")


def run_rescore(session: Session) -> Result:
    run_log, parts, _, rollouts = session
    home, source = run_log.home, get_run(run_log.home, run_log.run.parent or "")
    check_source(home, source)
    stored = EpisodeStore(home, source.name)
    run_log.pin(f"episodes:{source.name}", [stored.count(), source.result])
    steps = run_log.settings.train.steps, played_in(home, source).provenance.get("steps_per_epoch")
    gradings = {part.name: part.environment.grading(*steps) for part in parts}
    rescorer = Rescorer(run_log, rollouts.successes, gradings, source)
    tasks = [task for split in SPLITS for task in stored.tasks(split)]
    for part in parts:
        with naming(part.name):
            part.environment.require_reward()
            part.environment.playable([task for task in tasks if task.source_name == part.name], None, stored=True)
            check_success_name(part.settings, rescorer.samples(part.name))
    for (step, split), places in groupby(stored.places(), lambda place: place[:2]):
        rescorer.grade_pass(step, split, [index for _, _, index in places])
    rescorer.count.require_a_score()
    return {"source": source.name, **_result(run_log.episodes, source)}


class Rescorer:
    def __init__(self, run_log: RunLog, successes: Successes, gradings: Mapping[Name, Grading], source: Run) -> None:
        self._run_log, self._successes, self._gradings, self._source = run_log, successes, gradings, source
        self._stored = EpisodeStore(run_log.home, source.name)
        self._from_run = parse(source.settings).train.from_run if source.kind == "train" else None
        self.count, self._failed_in_play = ScoreCount(run_log, "Rescoring", self._stored.count()), 0

    def samples(self, name: Name) -> Iterator[Episode]:
        """One group of a source graded anew and not stored, then each of its episodes as it was played."""
        groups = (self._as_played(*place) for place in self._stored.places())
        for number, group in enumerate(group for group in groups if source_of(group) == name):
            if not number:
                yield from self._gradings[name].changes([replace(e, graded=e.outcome == "error") for e in group])
            yield from group

    def grade_pass(self, step: int, split: Split, indices: Sequence[int]) -> None:
        run_log, counts = self._run_log, Counter[str]()
        tallies: defaultdict[Name, Tally] = defaultdict(Tally)
        run_log.episodes.reopen_errors(step, split)
        withdrawn = self._successes.withdrawn
        graded = Pass(run_log.episodes, step, split, self._gradings).grade(self._copies(step, split, indices))
        for group in self._successes.settled(graded):
            tallies[source_of(group)].add([episode for episode in group if not episode.teacher])
            for prefix in {"", metric_prefix(source_of(group))}:
                counts.update({f"{prefix}groups": 1, f"{prefix}groups_with_signal": int(group_has_signal(group))})
            self.count.add(group, with_teacher=True)
            self.count.require_a_score(after=HOPELESS_AFTER + self._failed_in_play)
        if self._successes.withdrawn != withdrawn:
            tallies.clear()
            for episodes in run_log.episodes.by_task(split, step):
                tallies[source_of(episodes)].add(episodes)
        training = self._source.played_as in TRAINING_KINDS
        figures = combined({name: asdict(tally.summary()) for name, tally in tallies.items()}, self._source.weights)
        prefix = f"{split}/" if training and split != "train" else ""
        metrics = as_metrics(figures, prefix) if figures["episodes"] else {}
        run_log.record(step, {**metrics, **(counts if training and split == "train" else {})}, replace=True)

    def _copies(self, step: int, split: Split, indices: Sequence[int]) -> Iterator[list[Episode]]:
        """Copy the source's groups. What the run has already is left as it is, so a resume grades only the rest."""
        ours = self._run_log.episodes
        for index in indices:
            played = self._as_played(step, split, index)
            self._failed_in_play += sum(episode.outcome == "error" for episode in played)
            ours.add(*(replace(e, graded=not self._gradings[source_of(played)].awaited_by(e)) for e in played))
            yield ours.group(step, split, index)

    def _as_played(self, step: int, split: Split, index: int) -> list[Episode]:
        """Read a group without grades. `train --from-run` stored its first ones graded: they come from `collect`."""
        members = self._stored.group(step, split, index, as_played=True)
        if not self._from_run or split != "train":
            return members
        collected = EpisodeStore(self._run_log.home, self._from_run)
        twins = collected.read(task_id=members[0].task.id)
        if [twin.messages for twin in twins] != [member.messages for member in members]:
            return members
        played = collected.group(twins[0].step, twins[0].split, twins[0].group, as_played=True)
        return [replace(episode, step=step, split=split, group=index) for episode in played]


def _result(store: EpisodeStore, source: Run) -> Result:
    """Give the figures. For a training run, those of all its training episodes, and its final test."""
    earlier = source.result or {}
    split = "train" if source.played_as in TRAINING_KINDS else store.places()[0][1]
    tasks = store.tasks(split)
    result = {"split": split, **figures_of(tasks, store.by_task(split), source.weights)} if tasks else {}
    if "test" in earlier:
        steps, tasks = {"start": 0, "test": earlier["checkpoint"]}, store.tasks("test")
        result |= {name: figures_of(tasks, store.by_task("test", step), source.weights) for name, step in steps.items()}
        result |= {
            "checkpoint": earlier["checkpoint"],
            "difference": difference_on_test(store, steps["test"], source.weights),
        }
    return result
