"""Groups as the page lists and opens them."""

from collections.abc import Sequence
from dataclasses import asdict

from ...core.episode import Episode
from ...registry.episodes import EpisodeStore
from ...registry.filters import Filter
from ...registry.groups import Order, Outline, grades, outlines
from ...registry.home import Home
from ...registry.runs import Run
from ...reporting.page import Shown
from ...reporting.transcripts import WHOLE, Limits, excerpt, shown_group, shown_tokens
from ...session.tokens import Decoder, marked_tokens
from .advantages import advantages_of

PAGE = 50
LISTED_GRADES = 16


def listed_groups(home: Home, run: Run, wanted: Filter, order: Order, page: int) -> Shown:
    """One page of the groups that have a matching episode, and whether there are `more`."""
    found = outlines(home, run.name, wanted, order, PAGE + 1, page * PAGE)
    store = EpisodeStore(home, run.name)
    listed = [
        _heading(run, outline, first) | {"members": grades(home, run.name, outline, wanted, LISTED_GRADES)}
        for outline in found[:PAGE]
        for first in list(store.find(Filter(outline.step, outline.split, group=outline.group), limit=1))
    ]
    return {"groups": listed, "more": len(found) > PAGE}


def opened_group(
    home: Home, run: Run, outline: Outline, episodes: Sequence[Episode], wanted: Filter, limits: Limits
) -> Shown:
    """A group with the transcripts of `episodes`, which may be only some of its members."""
    graded = {grade["sample"]: grade for grade in grades(home, run.name, outline, wanted)}
    shown = shown_group(episodes, advantages_of(home, run, outline), limits)
    masking = run.settings["grpo"]["mask_truncated_completions"]
    for episode, member in zip(episodes, shown["members"], strict=True):
        in_update = run.played_as == "train" and episode.split == "train" and member["advantage"] is not None
        member["trained"] = in_update and not (masking and episode.outcome != "finished")
        member |= graded.get(episode.sample, {})  # A live run may have just taken back a failed episode.
    return _heading(run, outline, episodes[0]) | shown | {"size": len(graded)}


def first_group(home: Home, run: Run, place: Filter, wanted: Filter, decoder: Decoder | None) -> Shown | None:
    """The first group at a place, whole. With a `decoder`, its members have their tokens."""
    for outline in outlines(home, run.name, place, limit=1):
        if episodes := EpisodeStore(home, run.name).group(outline.step, outline.split, outline.group):
            group = opened_group(home, run, outline, episodes, wanted, WHOLE)
            for member, spans in zip(
                group["members"], marked_tokens(run, episodes, decoder) if decoder else (), strict=False
            ):
                member["tokens"] = spans and shown_tokens(spans, WHOLE)
            return group
    return None


def course(home: Home, run: Run, task: str) -> list[Shown]:
    """Every group that played a task."""
    return [asdict(outline) | {"run": run.name} for outline in outlines(home, run.name, Filter(task_id=task))]


def excerpts(home: Home, run: Run, step: int | None, split: str | None, tasks: Sequence[str]) -> dict[str, str]:
    store = EpisodeStore(home, run.name)
    return {task: excerpt(episode) for task in tasks for episode in store.read(step, split, task, limit=1)}


def _heading(run: Run, outline: Outline, first: Episode) -> Shown:
    about = {"source": first.task.source_name, "scenario": first.task.scenario, "excerpt": excerpt(first)}
    return asdict(outline) | about | {"run": run.name}
