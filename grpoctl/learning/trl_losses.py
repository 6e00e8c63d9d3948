"""The losses of TRL's SFT and DPO trainers, on log-probs that the policy's own network computed.

The trainers' forward pass is not used. On a CPU it projects every position, prompts and padding included, onto the
vocabulary; in TRL 1.15 it needs a GPU; and it can share no prefix.
"""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PrinterCallback

from ..core.errors import hide_if_broken
from ..core.settings import WarmStartSettings

hide_if_broken("wandb")  # Before TRL loads its trainers, which look for it.

DPO_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


class Computed(PreTrainedModel):  # type: ignore[misc]
    """Stands in for a model: it answers with the log-probs [rows, tokens] that come in its input `key`."""

    def __init__(self, key: str) -> None:
        super().__init__(PreTrainedConfig())
        self.key, self.generation_config = key, GenerationConfig()

    def __call__(self, attention_mask: Tensor, **inputs: Any) -> SimpleNamespace:
        unused = torch.zeros_like(inputs[self.key])  # For metrics that need logits, and which are not recorded.
        extras = {"entropy": unused, "mean_logits": unused, "is_top1": unused.bool()}
        return SimpleNamespace(log_probs=inputs[self.key], label_mask=attention_mask[:, 1:].bool(), **extras)


class Contained:
    """Keeps a trainer from reporting its use, and from preparing a data set."""

    def _send_telemetry(self) -> None:
        pass

    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset


class SftLoss:
    def __init__(self, tokenizer: Any, folder: Path) -> None:
        self._trainer = _trainer(trl.SFTTrainer, trl.SFTConfig(**_arguments(folder)), tokenizer)

    def __call__(self, logprobs: Sequence[Tensor]) -> tuple[Tensor, dict[str, float]]:
        """The mean over all tokens. Each tensor holds the log-probs of one example's replies."""
        return _compute(self._trainer, _inputs(logprobs), ())


class DpoLoss:
    def __init__(self, tokenizer: Any, folder: Path, settings: WarmStartSettings) -> None:
        config = trl.DPOConfig(**_arguments(folder), beta=settings.dpo_beta, loss_type=[settings.dpo_loss_type])
        self._trainer = _trainer(trl.DPOTrainer, config, tokenizer, ref_model=Computed("reference"))

    def __call__(self, logprobs: Sequence[Tensor], reference: Tensor) -> tuple[Tensor, dict[str, float]]:
        """The mean over pairs. `logprobs` alternate chosen and rejected; `reference` [pairs, 2] holds their sums."""
        inputs = _inputs([*logprobs[::2], *logprobs[1::2]])
        inputs["completion_mask"] = inputs["attention_mask"]
        inputs["reference"] = reference.T.reshape(-1, 1)  # As rows of one token: the trainer only sums them.
        return _compute(self._trainer, inputs, DPO_METRICS)


def _arguments(folder: Path) -> dict[str, Any]:
    """A trainer makes its `output_dir`, so give one that exists. It writes nothing there."""
    return {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}


def _trainer(stock: type, config: Any, tokenizer: Any, **more: Any) -> Any:
    placeholder = Dataset.from_dict({"input_ids": [[0]]})
    trainer = type(stock.__name__, (Contained, stock), {})(
        model=Computed("policy"), args=config, train_dataset=placeholder, processing_class=tokenizer, **more
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _inputs(logprobs: Sequence[Tensor]) -> dict[str, Tensor]:
    # The trainers take a row's first token to have no log-prob.
    mask = pad(pad_sequence([torch.ones(len(row), dtype=torch.long) for row in logprobs], batch_first=True), (1, 0))
    return {"input_ids": mask, "attention_mask": mask, "policy": pad_sequence([*logprobs], batch_first=True).cpu()}


def _compute(trainer: Any, inputs: dict[str, Tensor], metrics: Sequence[str]) -> tuple[Tensor, dict[str, float]]:
    loss = trainer.compute_loss(trainer.model, inputs)
    trainer.log({})
    logged = trainer.state.log_history.pop()
    return loss, {"loss": loss.item(), **{name: logged[name] for name in metrics}}
