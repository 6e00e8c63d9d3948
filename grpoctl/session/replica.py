"""A run's weights in each training process. The first process runs the command, and the others follow its orders."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..core.episode import Episode
from ..core.settings import Settings
from ..learning.learner import Learner
from ..learning.objectives.grpo import Grpo, GrpoData
from ..models.base import describe_base
from ..models.policy import Policy
from ..models.team import Team
from .states import read_state

P = ParamSpec("P")
T = TypeVar("T")


class Replica:
    """Its methods are the orders. Give them through `everywhere`."""

    policy: Policy
    learner: Learner[GrpoData]

    def __init__(self, team: Team) -> None:
        self._team, self._busy = team, False

    def everywhere(self, order: Callable[Concatenate["Replica", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        self._team.tell((order.__name__, args, kwargs))
        self._busy = True
        result = order(self, *args, **kwargs)
        self._busy = False
        return result

    def follow(self) -> None:
        while told := self._team.tell():
            getattr(self, told[0])(*told[1], **told[2])

    def load(self, settings: Settings, folder: Path | None, trainable: bool, added_tokens: bool) -> Policy:
        vars(self).pop("learner", None)
        if vars(self).pop("policy", None):
            gc.collect()
        shards = self._team.size if settings.train.sharding == "fsdp2" else 1
        lora = settings.lora if trainable else None
        base = describe_base(settings.model, folder if added_tokens else None)
        self.policy = Policy(base, settings.model, folder, lora, settings.run.seed, shards)
        if shards > 1 and self._team.rank == 0:
            self.policy.network.on_forward = lambda: self._busy or self._team.tell(("lend", (), {}))
        return self.policy

    @torch.no_grad()
    def lend(self) -> None:
        """The first process is making a pass of its own, such as to sample, and needs this one's shares."""
        self.policy.network.idle()

    def prepare(self, settings: Settings, state: Path | None) -> None:
        objective = Grpo(settings.grpo, settings.rollout, settings.teacher)
        self.learner = Learner(self.policy, objective, settings.train, self._team)
        if state:
            self.learner.restore(read_state(state))

    def update(
        self, groups: list[list[Episode]], rate: float, beta: float, off_policy: bool, seed: int
    ) -> dict[str, float]:
        metrics = self.learner.update(GrpoData(groups, beta, off_policy), rate, seed).metrics
        if self._team.size > 1 and self.policy.network.device.type == "cuda":
            torch.cuda.empty_cache()  # A server may be about to wake on this GPU.
            self._team.gather(None)
        return metrics

    def state(self) -> dict[str, Tensor]:
        return self.learner.state()

    def rewind(self) -> None:
        self.policy.assign()

    def save(self, folder: Path) -> None:
        self.policy.save(folder if self._team.rank == 0 else None)

    def dismiss(self) -> None:
        """If an order failed half-way the others cannot listen, and the launcher ends them."""
        if not self._busy:
            with suppress(RuntimeError):
                self._team.tell(None)


@cache
def launched_replica() -> Replica:
    """Only for a process that a launcher started."""
    team = Team()
    team.join()
    return Replica(team)
