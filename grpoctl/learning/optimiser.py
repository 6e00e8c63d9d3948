"""AdamW with clipping and loss scaling, whose state is plain tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.settings import TrainSettings
from ..models.policy import Policy

MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Optimiser:
    def __init__(self, policy: Policy, settings: TrainSettings) -> None:
        self._policy, self._max_norm = policy, settings.max_grad_norm
        self._parameters = list(policy.trainable.values())
        self._adamw = torch.optim.AdamW(
            [
                {"params": [p for p in self._parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
                {"params": [p for p in self._parameters if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            fused=True,
        )
        # Small gradients vanish in fp16. The scale halves whenever they overflow instead.
        self._loss_scale = 2.0**12 if policy.network.dtype == torch.float16 else 1.0

    def backward(self, loss: Tensor) -> None:
        (loss * self._loss_scale).backward()

    def step(self, learning_rate: float) -> float | None:
        """Apply the gradient and give its norm. None: it was not finite, and nothing was changed."""
        gradients = []
        for parameter in self._parameters:
            # Where every group was skipped the gradient is 0, not absent: momentum and decay go on.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        norm = float(torch.nn.utils.get_total_norm(gradients)) / self._loss_scale
        if finite := norm < float("inf"):
            clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
            torch._foreach_mul_(gradients, clip / self._loss_scale)
            for group in self._adamw.param_groups:
                group["lr"] = learning_rate
            self._adamw.step()
        else:
            self._loss_scale = max(1.0, self._loss_scale / 2)
        self._adamw.zero_grad()
        return norm if finite else None

    def state(self) -> dict[str, Tensor]:
        """What trains and its moments, by name."""
        tensors = {"loss_scale": torch.tensor(self._loss_scale)}
        for name, parameter in self._policy.trainable.items():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}/{key}": value for key, value in self._adamw.state.get(parameter, {}).items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._policy.assign(tensors)
        self._loss_scale = float(tensors["loss_scale"])
        for name, parameter in self._policy.trainable.items():
            if f"{name}/step" in tensors:
                self._adamw.state[parameter] = {
                    key: tensors[f"{name}/{key}"].to(parameter.device, copy=True) for key in MOMENTS
                }
