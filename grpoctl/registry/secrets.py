"""The secrets that runs were given as they are. Only this process's memory holds them."""

import os

from ..core.secret_settings import Secrets, Table, hidden, restored

_held: dict[str, Secrets] = {}  # By the run's owner, since one name means other keys to other runs.


def held(owner: str) -> Secrets:
    return _held.get(owner, {})


def to_store(owner: str, settings: Table, stored: Table) -> Table:
    """Hold the settings' secrets, and mask them. One that 0.1.0 `stored` stays until replaced, so the run resumes."""
    marked, given = hidden(settings)
    _held[owner] = held(owner) | given
    return restored(marked, {name: old for name, old in hidden(stored)[1].items() if given.get(name, old) == old})


def from_store(owner: str, stored: Table) -> Table:
    """Mask stored settings. A secret that 0.1.0 stored is held, and serves where no other is given."""
    marked, old = hidden(stored)
    _held[owner] = {name: secret for name, secret in old.items() if not os.environ.get(name)} | held(owner)
    return marked
