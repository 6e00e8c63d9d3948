"""A run's weights in each training process. The first process runs the command, and the others repeat its calls."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..core.progress import log
from ..core.settings import Settings, TrainSettings
from ..models.team import Team
from .launch import import_loader, launched

# A launched process gets here before it knows the loader, which may have to be imported before transformers.
if TYPE_CHECKING:
    from ..learning.learner import Learner, Objective, Update
    from ..models.policy import Policy

P = ParamSpec("P")
T = TypeVar("T")

OLDER = "older/"


def on_all_ranks(method: Callable[Concatenate[Replica, P], T]) -> Callable[Concatenate[Replica, P], T]:
    """Broadcast each call that the first process makes, for the others to repeat."""

    def call(replica: Replica, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if replica.team.rank == 0:
            replica.team.broadcast((method.__name__, args, kwargs))
        replica.busy = True
        result = method(replica, *args, **kwargs)
        replica.busy = False
        return result

    return call


class Replica:
    policy: Policy
    learner: Learner[Any]
    older: Policy | None = None  # With `train.lag`, in the first process: the policy before its latest update.

    def __init__(self, team: Team) -> None:
        self.team, self.busy = team, False

    def follow(self) -> None:
        while call := self.team.broadcast():
            getattr(self, call[0])(*call[1], **call[2])

    @on_all_ranks
    def load(self, settings: Settings, folder: Path | None, trainable: bool, added_tokens: bool) -> Policy:
        import_loader(settings)
        from ..models.base import describe_base
        from ..models.policy import Policy

        self.older = None
        vars(self).pop("learner", None)
        if vars(self).pop("policy", None):
            gc.collect()
        shards = self.team.size if settings.train.sharding == "fsdp2" else 1
        lora = settings.lora if trainable else None
        base = describe_base(settings.model, folder if added_tokens else None)
        self.policy = Policy(base, settings.model, folder, lora, settings.run.seed, shards)
        if shards > 1 and self.team.rank == 0:
            self.policy.network.on_forward = lambda: self.busy or self.team.broadcast(("share_forward", (), {}))
        return self.policy

    @torch.no_grad()
    def share_forward(self) -> None:
        """Lend this process's shards to a pass that the first one makes alone, such as to sample."""
        self.policy.network.idle()

    @on_all_ranks
    def prepare(self, objective: Objective[Any], train: TrainSettings, state: Path | None) -> None:
        from ..learning.learner import Learner
        from ..models.snapshot import snapshot

        self.older = snapshot(self.policy) if train.lag and self.team.rank == 0 else None
        self.learner = Learner(self.policy, objective, train, self.team)
        if state:
            self.learner.restore(tensors := load_file(state))
            if self.older:
                self.older.assign({name: tensors[OLDER + name] for name in self.older.trainable})

    def keep_older(self) -> None:
        """Make `older` the present policy, which is about to be updated."""
        from ..models.snapshot import catch_up

        assert self.older is not None
        catch_up(self.older, self.policy)

    @on_all_ranks
    def update(self, data: object, learning_rate: float, seed: int) -> Update:
        update = self.learner.update(data, learning_rate, seed)
        if self.team.size > 1 and self.policy.network.device.type == "cuda":
            torch.cuda.empty_cache()  # A server may be about to wake on this GPU.
            self.team.gather(None)
        return update

    @on_all_ranks
    def state(self) -> dict[str, Tensor]:
        older = self.older.trainable if self.older else {}
        return self.learner.state() | {OLDER + name: weight for name, weight in older.items()}

    @on_all_ranks
    def rewind(self) -> None:
        self.policy.assign()

    @on_all_ranks
    def save(self, folder: Path) -> None:
        self.policy.save(folder if self.team.rank == 0 else None)

    def dismiss(self) -> None:
        """Let the other processes exit. If a call failed half-way they cannot listen, and the launcher ends them."""
        if not self.busy:
            with suppress(RuntimeError):
                self.team.broadcast(None)


@cache
def launched_replica() -> Replica:
    """Join the processes that a launcher started, once."""
    team = Team()
    team.join()
    return Replica(team)


def replica_for(kind: str) -> Replica:
    """Give a run of this kind its replica. Only `train` shares its work with other processes."""
    if launched() and kind != "train":
        log.warning(f"{kind} runs in one process, so the others are idle.")
    return launched_replica() if launched() and kind == "train" else Replica(Team())
