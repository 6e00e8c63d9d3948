"""Beginning and resuming a sweep, and its rounds.

A candidate has the sweep's full `train.steps` from the start, and is only paused. So its learning rate, beta and
curriculum are at every step those of a run that goes straight through.
"""

import gc
import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import RunError, UsageError
from ...core.layers import Layer, changed, parse
from ...core.progress import OnProgress, log
from ...registry.checkpoints import validation_scores
from ...registry.files import stored_files
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import Run, check_name, claim, create_run, discard_if_empty, get_run, taken_names, update_run
from ...registry.sweeps import candidates_of, copy_first_validation
from ...session.lifecycle import begin, carry_on, recording_failure
from ...session.origins.provenance import Changed, input_hashes, refuse_changes, versions
from ...session.origins.references import resolve
from ...session.session import Result, Session
from ...session.settings.configuration import Asked
from ...session.settings.secrets import say_how_to_give_again, with_secrets
from ..inspection.showing import with_full_paths
from ..running import amendment
from .candidates import Tried, label, plan
from .halving import Round, ranked, rounds_for
from .standings import judged_at, standings


def start(home: Home, name: str | None, asked: Asked, tried: Tried, on_progress: OnProgress | None) -> Result:
    settings, candidates = plan(home, asked, tried)
    with_secrets(settings, "train")
    if name is None:
        taken = {other.partition("-")[0] for other in taken_names(home)}
        name = next(f"sweep{n}" for n in itertools.count(1) if f"sweep{n}" not in taken)
    for each in (name, *(f"{name}-{number}" for number in range(1, len(candidates) + 1))):
        check_name(home, each)
    provenance = {
        "versions": versions(),
        "hashes": input_hashes(settings, resolve(home, settings.model.adapter)),
        "candidates": candidates,
        "rounds": rounds_for(len(candidates), settings.train.steps),
        "scores": [],
    }
    about = {"env": "+".join(settings.mix) or settings.env.name, "model": settings.model.name}
    with create_run(home, name, kind="sweep", settings=settings.model_dump(), provenance=provenance, **about) as run:
        say_how_to_give_again(run)
        try:
            return Sweep(home, run, on_progress).finish()
        except UsageError:
            if not candidates_of(home, run):
                discard_if_empty(home, name)
            raise


def resume(
    home: Home, name: str, steps: int | None, changes: Mapping[str, Any], on_progress: OnProgress | None
) -> Result:
    """`changes` are to the machinery and the secrets, for the sweep and each candidate that goes on."""
    if steps is not None:
        raise UsageError(f"--steps extends a training run, and {name} is a sweep. Name one of its candidates.")
    with claim(home, name):
        amend = amendment(home, run := get_run(home, name), None, changes)
        if run.result and all(stored.intact() for stored in stored_files(home, name)):
            log.info(f"{name} is done.")
            return with_full_paths(home, run.result)
        with_secrets(parse(amend(run).given_settings), "train")
        return Sweep(home, update_run(home, name, status="running", error=None), on_progress, changes).finish()


@dataclass
class Sweep:
    home: Home
    run: Run
    on_progress: OnProgress | None
    changes: Mapping[str, Any] = field(default_factory=dict)

    def finish(self) -> Result:
        """Play the rounds whose scores are not stored yet, and have the winner play the test."""
        rounds = [Round(*each) for each in self.run.provenance["rounds"]]
        history = [dict(scores) for scores in self.run.provenance["scores"]]
        with recording_failure(self.home, self.run.name):
            for index in range(len(history), len(rounds)):
                step, room = rounds[index]
                entrants = sorted(ranked(history)[:room]) if history else list(range(1, room + 1))
                log.info(f"Round {index + 1} of {len(rounds)}: {len(entrants)} candidates train to step {step}.")
                history.append(self._round(entrants, step))
                stored = self.run.provenance | {"scores": [list(scores.items()) for scores in history]}
                self.run = update_run(self.home, self.run.name, provenance=stored)
            self._advance(ranked(history)[0], None)
            result = standings(self.home, self.run, rounds, history)
            update_run(self.home, self.run.name, status="done", result=result)
        return with_full_paths(self.home, result)

    def _round(self, entrants: list[int], step: int) -> dict[int, float]:
        arrived = {}
        for number in entrants:
            with self._going_on_without(number):
                arrived[number] = self._require_a_score(self._advance(number, step), step)
        if not arrived:
            first = candidates_of(self.home, self.run)[entrants[0]]
            raise RunError(f"No candidate reached step {step}. {first.name} failed: {first.error}")
        scores = {number: validation_scores(self.home, run, [*arrived.values()]) for number, run in arrived.items()}
        return {number: scores[number][judged_at(run, step)][0] for number, run in arrived.items()}

    def _require_a_score(self, run: Run, step: int) -> Run:
        if (reached := judged_at(run, step)) not in validation_scores(self.home, run):
            error = f"Validation gave no {run.settings['checkpoint']['metric_for_best_model']} at step {reached}."
            update_run(self.home, run.name, status="failed", error=error)
            raise RunError(error)
        return run

    @contextmanager
    def _going_on_without(self, number: int) -> Iterator[None]:
        """Let a candidate fail. A full disk, a changed input or bad input to all would fail the others too."""
        try:
            yield
        except (OSError, sqlite3.Error, Changed):
            raise
        except Exception as error:
            run = candidates_of(self.home, self.run).get(number)
            # Only settings that the model refuses, such as a LoRA's targets, are bad input to one candidate alone.
            alone = run and not read_metrics(self.home, run.name) and self._validated()
            if not run or (isinstance(error, UsageError) and not alone):
                raise
            log.warning(f"{run.name} failed, and is out of the sweep: {error}")

    def _advance(self, number: int, until: int | None) -> Run:
        """Train a candidate up to the step `until`, or with None to its end and its test."""
        run = candidates_of(self.home, self.run).get(number)
        if run and _has_reached(run, until):
            return run
        first = self._validated()

        def work(session: Session) -> Result:
            from ..training.grpo import run_training  # It brings in torch.

            if first and not read_metrics(self.home, session.run_log.name):
                copy_first_validation(self.home, first.name, session.run_log.name)
            return run_training(session, until)

        gc.collect()  # The last candidate's weights.
        if run:
            amend = amendment(self.home, run, None, self.changes)
            return get_run(self.home, carry_on(self.home, run.name, work, self.on_progress, amend)["run"])
        candidate, name = self.run.provenance["candidates"][number - 1], f"{self.run.name}-{number}"
        settings = changed(parse(self.run.given_settings), candidate["settings"] | _settled_by(first))
        origin = resolve(self.home, settings.model.adapter)
        refuse_changes(self.run.name, self.run.provenance["hashes"], input_hashes(parse(self.run.settings), origin))
        log.info(f"{name} tries {label(candidate['tried'])}.")
        place = {
            "owner": self.run.owner,
            "number": number,
            "pauses": [step for step, _ in self.run.provenance["rounds"]],
        }
        pins = first.provenance["pins"] if first else {}
        begin(self.home, "train", name, settings, origin, work, self.on_progress, sweep=place, pins=pins)
        return get_run(self.home, name)

    def _validated(self) -> Run | None:
        """The first candidate that has validated the start."""
        runs = candidates_of(self.home, self.run).values()
        return next((run for run in runs if 0 in validation_scores(self.home, run)), None)


def _has_reached(run: Run, until: int | None) -> bool:
    result = run.result or {}
    if run.status == "paused" and until:
        return bool(result["steps"] >= until or result["ended"])
    return run.status == "done"


def _settled_by(first: Run | None) -> Layer:
    """A Hub model may get a new commit while the sweep runs."""
    return {"model.revision": first.settings["model"]["revision"]} if first else {}
