"""The report's page: the answers that `ui` would give about some runs, written into one file."""

from collections.abc import Iterator, Sequence

from ...registry.filters import Filter
from ...registry.groups import count_episodes
from ...registry.home import Home
from ...registry.runs import Run, now
from ...reporting.page import Shown, render_page
from ..browsing.groups import excerpts
from ..browsing.results import shown_results, task_changes
from ..browsing.runs import curves, listed_runs, settings_table
from ..browsing.sweeps import listed_candidates
from ..inspection.diagnosing import findings
from .pairing import Pair, Side
from .report_groups import Place, held_groups
from .report_images import held_images
from .report_results import pairs_of

TRANSCRIPT_BYTES = 6_000_000
IMAGE_BYTES = 6_000_000
LISTED_TASKS = 1000
OPENED_TASKS = 25
"""Of the tasks gained, and again of those lost."""


def report_page(
    home: Home,
    runs: Sequence[Run],
    results: Sequence[Sequence[Side]],
    pairs: Sequence[Pair],
    episodes: int,
    tokens: bool,
) -> str:
    """The report's HTML, with views of the runs together and of each alone. They share the transcripts' budget."""
    names = [run.name for run in runs]
    together = _of_several(home, runs, results, pairs)
    several = {",".join(names): together}
    for run, played in zip(runs, results, strict=True) if runs[1:] else ():
        several[run.name] = _of_several(home, [run], [played], pairs_of(home, [played]))
    each: dict[str, Shown] = {}
    for place, (run, listed) in enumerate(zip(runs, listed_runs(home, runs), strict=True)):
        share, wanted = (episodes + len(runs) - 1 - place) // len(runs), _wanted(run, together["changes"])
        each[run.name] = {
            "listed": listed,
            "candidates": listed_candidates(home, run),
            "findings": findings(home, run),
            "curves": curves(home, [run]),
            "rest": curves(home, [run], rest=True),
            "groups": held_groups(home, run, wanted, share, TRANSCRIPT_BYTES // len(runs), tokens),
            "errors": count_episodes(home, run.name, Filter(errors=True)),
            "failures": count_episodes(home, run.name, Filter(mark="failure")),
            "excerpts": dict(_excerpts(home, run, [pair for view in several.values() for pair in view["changes"]])),
        }
    images = held_images([run["groups"] for run in each.values()], IMAGE_BYTES)
    stored = {"made_at": now(), "names": names, "each": each, "several": several, "images": images}
    return render_page(f"{', '.join(names)} · grpoctl report", stored)


def _of_several(home: Home, runs: Sequence[Run], results: Sequence[Sequence[Side]], pairs: Sequence[Pair]) -> Shown:
    return {
        "results": shown_results(home, results, pairs),
        "changes": task_changes(home, pairs, LISTED_TASKS),
        "settings": settings_table(runs),
    }


def _wanted(run: Run, changes: Sequence[Shown]) -> list[Place]:
    """Both sides of the tasks that changed most, losses before gains of the same rank."""
    ranked = [
        (rank, (side["step"], side["split"], task))
        for pair in changes
        for sign in (-1, 1)
        for rank, row in enumerate([row for row in pair["tasks"] if sign * row["change"] > 0][:OPENED_TASKS])
        for side, task in zip(pair["sides"], row["ids"], strict=True)
        if side["run"] == run.name
    ]
    return [place for _, place in sorted(ranked, key=lambda item: item[0])]


def _excerpts(home: Home, run: Run, changes: Sequence[Shown]) -> Iterator[tuple[str, str]]:
    for pair in changes:
        if (side := pair["sides"][1])["run"] == run.name:
            tasks = [row["ids"][1] for row in pair["tasks"]]
            yield from excerpts(home, run, side["step"], side["split"], tasks).items()
