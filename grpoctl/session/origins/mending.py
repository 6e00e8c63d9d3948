"""Resuming after a reward's code has changed, as it does once a typo in it is found."""

from collections.abc import Mapping

from ...core.progress import log
from ...inputs.code.plugins import GLOBALS
from ...registry.episodes import EpisodeStore, Filter
from ...registry.home import Home
from ...registry.metrics import read_metrics
from ...registry.runs import Run, update_run
from .provenance import Changed, of_a_reward, refuse_changes


def with_present_inputs(home: Home, run: Run, present: Mapping[str, str]) -> Run:
    """The run, if it can go on with inputs of these hashes. While it has no score, its reward may be mended."""
    stored, episodes = run.provenance["hashes"], EpisodeStore(home, run.name)
    changed = [name for name in stored if stored[name] != present.get(name)]
    if changed and all(map(of_a_reward, changed)) and _has_no_score(home, run):
        log.info(f"Nothing in {run.name} has a score yet, so its episodes are graded with the reward as it is now.")
        for place in episodes.places():  # Also those for which it returned None.
            episodes.grade(episodes.group(*place, as_played=True))
        hashes = stored | {name: value for name, value in present.items() if of_a_reward(name)}
        return update_run(home, run.name, provenance=run.provenance | {"hashes": hashes})
    try:
        refuse_changes(run.name, stored, present)
    except Changed as refusal:
        if episodes.count() and any(map(of_a_reward, refusal.inputs)):
            in_python = any(name.startswith(GLOBALS) for name in stored)
            cure = f"grpoctl.rescore({run.name!r}, reward=...)" if in_python else f"grpoctl rescore {run.name}"
            raise Changed(run.name, refusal.inputs, f"To grade its stored episodes with the new code: {cure}") from None
        raise
    return run


def _has_no_score(home: Home, run: Run) -> bool:
    """Whether no score exists or was acted on. A GRPO step with metrics has acted, even if it dropped every group."""
    scored = list(EpisodeStore(home, run.name).find(Filter(rank="best"), limit=1))
    return not scored and not (run.kind == "train" and read_metrics(home, run.name))
