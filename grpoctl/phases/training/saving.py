"""Saving a training run's checkpoints and states, and finding the state to go on from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from ...core.errors import RunError
from ...core.progress import log
from ...registry.checkpoints import checkpoint_name, prune, state_name
from ...registry.files import stored_files, storing
from ...session.session import Session
from ...session.states import write_state


def save(session: Session, step: int, tensors: Mapping[str, Tensor], position: Mapping[str, Any]) -> None:
    """The policy as a checkpoint, then `tensors` and `position` as the state, which marks the save as complete."""
    home, run = session.home, session.run
    try:
        with storing(home, run.name, "checkpoint", checkpoint_name(step), step) as folder:
            folder.mkdir()
            session.save(folder)
        with storing(home, run.name, "state", state_name(step), step) as file:
            write_state(file, tensors, position)
    except SafetensorError as error:
        raise RunError(f"Could not write the checkpoint of step {step}: {error}") from error
    prune(home, run)


def latest_state(session: Session) -> Path | None:
    """The last state before anything damaged. Going on from there makes the damaged files again."""
    checkpoints = stored_files(session.home, session.run.name, "checkpoint")
    states = stored_files(session.home, session.run.name, "state")
    damaged = [stored for stored in checkpoints + states if not stored.intact()]
    usable = [state for state in states if all((state.step or 0) < (stored.step or 0) for stored in damaged)]
    for stored in damaged:
        origin = f"step {usable[-1].step}" if usable else "the start"
        log.warning(
            f"The {stored.kind} of step {stored.step} is damaged. Going on from {origin}, with stored episodes."
        )
    return usable[-1].path if usable else None
