"""AdamW with clipping and loss scaling, whose state is plain tensors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.settings import TrainSettings
from ..models.devices.room import needing_memory
from ..models.policy import Policy
from ..models.sharding import is_sharded, joined, own_part, share_of
from ..models.team import Team

MOMENTS = ("exp_avg", "exp_avg_sq")
FP16_SCALE = 2.0**12
GROW_AFTER = 50  # Steps. Torch waits for 2,000, which is longer than most runs.
NO_ROOM = "There is no memory for the optimiser's state. Train a LoRA or a smaller one, or use train.sharding=fsdp2."


class Optimiser:
    """Updates this process's part of each weight, which without sharding is all of it."""

    def __init__(self, policy: Policy, settings: TrainSettings, team: Team | None = None) -> None:
        self._policy, self._max_norm, self._team = policy, settings.max_grad_norm, team or Team()
        self._parts = {name: own_part(parameter) for name, parameter in policy.trainable.items()}
        self._adamw = torch.optim.AdamW(
            [
                {"params": [p for p in self._parts.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
                {"params": [p for p in self._parts.values() if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            fused=True,
        )
        # Small gradients vanish in fp16. The scale halves whenever they overflow instead, and later grows back.
        self._full_scale = FP16_SCALE if policy.network.dtype == torch.float16 else 1.0
        self._loss_scale, self._steps_at_scale = self._full_scale, 0
        self.steps = 0  # Of this process, applied or not.

    def bytes_to_come(self) -> int:
        """The memory for the gradient, and for the moments until the first step has made them."""
        return sum(part.nbytes * (1 if part in self._adamw.state else 3) for part in self._parts.values())

    def backward(self, loss: Tensor) -> None:
        (loss * self._loss_scale).backward()

    def forget_gradient(self) -> None:
        for name, parameter in self._policy.trainable.items():
            parameter.grad = self._parts[name].grad = None

    @needing_memory(NO_ROOM)
    def step(self, learning_rate: float) -> float | None:
        """Apply the gradient and give its norm. None: it was not finite, and nothing was changed."""
        whole: list[Tensor] = []
        shares: list[Tensor] = []
        for name, parameter in self._policy.trainable.items():
            # Where every group was skipped the gradient is 0, not absent: momentum and decay go on.
            part = self._parts[name]
            part.grad = torch.zeros_like(part) if parameter.grad is None else own_part(parameter.grad).contiguous()
            (shares if is_sharded(parameter) else whole).append(part.grad)
        self._team.add_up(whole)  # FSDP2 has added up the shares already.
        norms = [_norm(whole), *(self._team.gather(_norm(shares)) if shares else [])]
        norm = math.hypot(*norms) / self._loss_scale
        if finite := norm < math.inf:
            clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
            torch._foreach_mul_(whole + shares, clip / self._loss_scale)
            for group in self._adamw.param_groups:
                group["lr"] = learning_rate
            self._adamw.step()
            self._policy.changed()
        self._adjust_scale(finite)
        self.forget_gradient()
        self.steps += 1
        return norm if finite else None

    def redo(self, learning_rate: float) -> None:
        """Move the weights to where the last step would have left them at another rate.

        The step is computed again from the moments, a tensor at a time, so no copy of the weights is held.
        """
        for group in self._adamw.param_groups:
            taken, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
            for part in group["params"]:
                kept = self._adamw.state[part]
                spread = (kept["exp_avg_sq"] / _debiasing(beta2, kept["step"])).sqrt_().add_(group["eps"])
                direction = (kept["exp_avg"] / _debiasing(beta1, kept["step"])).div_(spread)
                part.add_(direction, alpha=taken).div_(1 - taken * decay)
                part.mul_(1 - learning_rate * decay).sub_(direction, alpha=learning_rate)
            group["lr"] = learning_rate
        self._policy.changed()

    def _adjust_scale(self, finite: bool) -> None:
        self._steps_at_scale += 1
        if not finite:
            self._loss_scale, self._steps_at_scale = max(1.0, self._loss_scale / 2), 0
        elif self._steps_at_scale == GROW_AFTER:
            self._loss_scale, self._steps_at_scale = min(self._full_scale, self._loss_scale * 2), 0

    def state(self) -> dict[str, Tensor]:
        """What trains and its moments, by name and whole, so that any number of processes can go on from it.

        Every process must call this, but only the first gets what is sharded.
        """
        tensors = {"loss_scale": torch.tensor(self._loss_scale)}
        if self._loss_scale < self._full_scale:
            tensors["steps_at_scale"] = torch.tensor(self._steps_at_scale)
        for name, parameter in self._policy.trainable.items():
            tensors[name] = joined(self._parts[name], parameter)
            if kept := self._adamw.state.get(self._parts[name]):
                tensors[f"{name}/step"] = kept["step"]
                tensors |= {f"{name}/{key}": joined(kept[key], parameter) for key in MOMENTS}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._policy.assign(tensors)
        self._loss_scale = float(tensors["loss_scale"])
        self._steps_at_scale = int(tensors.get("steps_at_scale", 0))
        for name, parameter in self._policy.trainable.items():
            if f"{name}/step" in tensors:
                kept = {key: share_of(tensors[f"{name}/{key}"], parameter) for key in MOMENTS}
                kept["step"], part = tensors[f"{name}/step"], self._parts[name]
                self._adamw.state[part] = {key: value.to(part.device, copy=True) for key, value in kept.items()}


def _debiasing(beta: float, steps: Tensor) -> Tensor:
    """1 - beta ** steps, without the digits that fp32 would lose in the subtraction."""
    return -(steps * math.log(beta)).expm1() if beta else torch.ones_like(steps)


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm(tensors))
