"""Results and comparisons as the page shows them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...core.episode import Episode
from ...core.mixture import key_of
from ...registry.checkpoints import best_checkpoint, shipped_checkpoint
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS
from ...reporting.differences import change
from ...reporting.page import Shown
from ...reporting.slices import SlicedTally
from ...reporting.verdicts import headline
from ...session.origins.references import played_in
from ..results.pairing import Pair, Side, by_slice
from ..results.report_exports import side_figures
from ..results.report_results import caveats

BINS = 20


def shown_results(home: Home, results: Sequence[Sequence[Side]], pairs: Sequence[Pair]) -> Shown:
    sides = [side for played in results for side in played]
    rewards = [e.reward or 0.0 for side in sides for e in side.episodes if _scored(e)]
    low, high = min(rewards, default=0.0), max(rewards, default=0.0)
    return {
        "results": [_result(home, side) | {"spread": _spread(side, low, high)} for side in sides],
        "comparisons": [_comparison(pair) | _sides(home, pair) | {"caveats": list(caveats(pair))} for pair in pairs],
    }


def _result(home: Home, side: Side) -> Shown:
    figures = side_figures(home, side) | _about(home, side)
    sources = {name: _sliced(part) | figures["by_source"][name] for name, part in side.by_source.items()}
    return figures | {"by_source": sources} if sources else _sliced(side) | figures


def _comparison(pair: Pair) -> Shown:
    found = pair.difference or {"verdict": None}
    sources = {
        name: _comparison(replace(part, difference=found["by_source"][name])) for name, part in pair.by_source.items()
    }
    return found | by_slice(pair) | {"by_source": sources, "headline": found["verdict"] and headline(found)}


def task_changes(home: Home, pairs: Sequence[Pair], limit: int | None = None) -> list[Shown]:
    """Each pair's shared tasks with both scores, the largest change first and a loss before a like gain."""
    return [
        _sides(home, pair) | {"shared": len(pair.shared), "tasks": _changes(pair)[:limit]}
        for pair in pairs
        if pair.difference
    ]


def _changes(pair: Pair) -> list[Shown]:
    """`ids` are a task's on each side: a mixture that is set against a plain run stores it under its source."""
    a, b = pair.means
    tasks = {episode.task.id: episode.task for episode in pair.b.episodes if episode.task.id in pair.shared}
    rows: list[Shown] = [
        {"ids": [key_of(side.source, name) for side in (pair.a, pair.b)], "source": task.source_name}
        | {"a": a[name], "b": b[name], "change": change(a[name], b[name])}
        for name, task in tasks.items()
    ]
    return sorted(rows, key=lambda row: (-abs(row["change"]), row["change"]))


def _sides(home: Home, pair: Pair) -> Shown:
    return {"title": f"{pair.b.label} against {pair.a.label}", "sides": [_about(home, pair.a), _about(home, pair.b)]}


def _about(home: Home, side: Side) -> Shown:
    place = {"run": side.run.name, "step": side.step, "split": side.split}
    return {"label": side.label, **place, "policy": _policy(home, side)}


def _policy(home: Home, side: Side) -> str:
    """Say which checkpoint, model or script played."""
    run = played_in(home, side.run)
    if script := run.settings["rollout"]["policy"]:
        return f"the policy {script}"
    if run.kind not in TRAINING_KINDS or not side.step:
        adapter = run.settings["model"]["adapter"]
        return f"checkpoint {adapter}" if adapter else f"{run.model or 'the model'} with no adapter"
    shipped, name = shipped_checkpoint(home, run), f"{run.name}@{side.step}"
    if not shipped or shipped.step != side.step:
        return f"{name}, the policy after step {side.step}"
    chosen = "the best on validation" if best_checkpoint(home, run) else "the last"
    fate = "which export and push ship" if shipped.path.exists() else "whose files have gone"
    return f"checkpoint {name}, {chosen}, {fate}"


def _sliced(side: Side) -> Shown:
    played = defaultdict(list)
    for episode in side.episodes:
        played[episode.task.id].append(episode)
    tally = SlicedTally(episodes[0].task for episodes in played.values())
    for episodes in played.values():
        tally.add(episodes)
    return tally.figures()


def _spread(side: Side, low: float, high: float) -> list[Shown]:
    """How many episodes of each source fall in each bin of reward. The bins are centred on the extremes."""
    width = (high - low) / BINS if change(low, high) else 1.0
    scored = filter(_scored, side.episodes)
    counts = Counter((e.task.source_name, round(((e.reward or 0.0) - low) / width)) for e in scored)
    return [
        {"source": source, "reward": low + place * width, "width": width, "episodes": count}
        for (source, place), count in counts.items()
    ]


def _scored(episode: Episode) -> bool:
    return episode.graded and episode.reward is not None and math.isfinite(episode.reward)
