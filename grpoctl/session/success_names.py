"""Refusing a `--success` that names nothing. Parts are declared nowhere, so it takes some looking."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress

from ..core.episode import Episode
from ..core.errors import UsageError, unknown
from ..core.settings import Settings
from ..inputs.code.plugins import live, parse_reward
from ..inputs.code.user_code import read_source, source_file
from ..rollout.grading.judge import ORIGINAL, SCORE
from ..rollout.grading.success import Threshold


def check_success_name(settings: Settings, samples: Iterable[Episode]) -> None:
    """Look for the name in the user's code, then in graded `samples`, of which no more are read than it takes."""
    if not settings.reward.success:
        return
    name, specs = Threshold.parse(settings.reward.success).name, list(map(parse_reward, settings.reward.functions))
    known = {"reward", *(spec.name for spec in specs), *((SCORE, ORIGINAL) if settings.judge.model else ())}
    # A part may be reported only on a win, which no sample has.
    as_a_key = re.compile(rf"""(["']){re.escape(name)}\1|\b{re.escape(name)}=""")
    if name in known or any(as_a_key.search(_code(s)) for s in (settings.env.name, *(spec.target for spec in specs))):
        return
    worked = False
    for episode in samples:
        known |= episode.parts.keys()
        worked |= episode.outcome != "error"
        if name in known:
            return
    if worked:  # Else the run is about to say what is broken.
        raise UsageError(f"--success: {unknown('function or part', name, known)}")


def _code(spec: str) -> str:
    """Read a user's own code. Empty for an installed name, and where there is no source."""
    if (found := live(spec)) is not None:
        with suppress(OSError, TypeError):
            return inspect.getsource(found)
        return ""
    file = source_file(spec)
    return read_source(file).decode(errors="replace") if file else ""
