"""The parts of an open run. Only a command's top function takes them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .environment import Environment
from .rollouts import Rollouts
from .run_log import RunLog
from .weights import Weights


class Session(NamedTuple):
    run_log: RunLog
    environment: Environment
    weights: Weights
    rollouts: Rollouts


Result = dict[str, Any]
Work = Callable[[Session], Result]
