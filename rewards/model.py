"""`--reward model:ID`: a sequence-classification model's score for a prompt and its completion."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import PositiveInt, validate_call

from grpoctl import UsageError

from .rule import OPTIONS

Messages = Sequence[Mapping[str, Any]]
Encoding = dict[str, list[int]]


class RewardModel:
    """A model with one output gives that logit, as in TRL. One with several gives the probability of `label`."""

    @validate_call(config=OPTIONS)
    def __init__(
        self,
        model: str,
        label: str | None = None,
        reads: Literal["conversation", "reply"] = "conversation",
        batch_size: PositiveInt = 8,
        max_length: PositiveInt | None = None,
        device: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._reads, self._batch_size = reads, batch_size
        source = {"revision": revision, "trust_remote_code": trust_remote_code}
        config = _loaded(transformers.AutoConfig, model, **source)
        _check_kind(model, config)
        self._output = _output(config, label)
        self._tokenizer = _loaded(transformers.AutoTokenizer, model, **source, truncation_side="left")
        _agree_on_padding(self._tokenizer, config.get_text_config())
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._max_length = min(filter(None, [max_length, positions, self._tokenizer.model_max_length, 2**20]))
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._model, report = _loaded(
            transformers.AutoModelForSequenceClassification,
            model,
            config=config,
            dtype=torch.float32 if place.type == "cpu" else "auto",
            output_loading_info=True,
            **source,
        )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"{model} lacks weights such as {missing[0]}, so its scores would be random.")
        self._model.to(place).eval()
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each new length.
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def __call__(self, prompts: Sequence[str | Messages], completions: Sequence[Messages]) -> list[dict[str, float]]:
        """Each distinct text is scored once, so that rounding cannot set equal replies apart."""
        texts = [self._texts(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        distinct = sorted(set(texts), key=lambda text: (sum(map(len, text)), text))
        scores: dict[tuple[str, ...], dict[str, float]] = {}
        for start in range(0, len(distinct), self._batch_size):
            batch = distinct[start : start + self._batch_size]
            encodings, cut = zip(*map(self._encoded, batch), strict=True)
            for text, score, truncated in zip(batch, self._scores(encodings), cut, strict=True):
                scores[text] = {"score": score, "truncated": truncated}
        return [scores[text] for text in texts]

    def _texts(self, prompt: str | Messages, completion: Messages) -> tuple[str, ...]:
        """One text or a pair, as the model was trained."""
        shown = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
        if shown and shown[-1]["role"] == "assistant":  # A prefill, with which the reply begins too.
            shown.pop()
        said = [{"role": m["role"], "content": self._plain(m["content"])} for m in completion]
        replies = [m["content"] for m in said if m["role"] == "assistant"]
        if self._reads == "reply":
            return (replies[-1] if replies else "",)
        if any(message.get("images") for message in [*shown, *completion]):
            raise UsageError("A reward model is shown no images. Use --judge, or give it the argument reads=reply.")
        if self._tokenizer.chat_template:
            tools = shown[0].pop("tools", None) if shown else None
            return (self._tokenizer.apply_chat_template([*shown, *said], tools=tools, tokenize=False),)
        return "\n\n".join(m["content"] for m in shown), "\n\n".join(m["content"] for m in said)

    def _plain(self, text: str) -> str:
        """A reply cannot write the model's own markers, nor a lone surrogate, which tokenizers refuse."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text.encode(errors="replace").decode())

    def _encoded(self, texts: tuple[str, ...]) -> tuple[Encoding, bool]:
        """And whether it was too long, and so lost its start."""
        templated = self._reads == "conversation" and self._tokenizer.chat_template
        options = {"add_special_tokens": not templated, "verbose": False}
        batch = [[text] for text in texts]  # Outside a list, an empty reply would be taken for no second text.
        encoding = self._tokenizer(*batch, **options)
        if truncated := len(encoding["input_ids"][0]) > self._max_length:
            encoding = self._tokenizer(*batch, **options, truncation=True, max_length=self._max_length)
        if not encoding["input_ids"][0]:  # No model takes an empty sequence.
            encoding = self._tokenizer([self._tokenizer.pad_token], **options)
        return {key: rows[0] for key, rows in encoding.items()}, truncated

    @torch.inference_mode()
    def _scores(self, encodings: Sequence[Encoding]) -> list[float]:
        batch = self._tokenizer.pad(list(encodings), padding_side="right", return_tensors="pt")
        logits = self._model(**batch.to(self._model.device)).logits.float()
        if logits.shape[-1] > 1:
            independent = self._model.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(-1)
        return list(logits[:, self._output].tolist())


def _loaded(kind: Any, model: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(model, **options)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError("it runs code of its own, so it needs trust_remote_code=true") from error
        no_folder = model.startswith((".", "/", "~")) and not Path(model).is_dir()
        reason = "there is no such folder." if no_folder else str(error).strip().splitlines()[0]
        raise UsageError(f"Cannot load the reward model {model!r}: {reason}\nGive a Hub id or a folder.") from error


def _check_kind(model: str, config: Any) -> None:
    kinds = config.architectures or []
    if kinds and not any("SequenceClassification" in kind or "Reward" in kind for kind in kinds):
        raise UsageError(
            f"{model} is a {kinds[0]}, and a reward model is a sequence classifier. "
            "For a language model to give scores, serve it and use --judge."
        )


def _output(config: Any, label: str | None) -> int:
    """The first of several outputs, which TRL takes, is as often the bad class as the good one."""
    labels = {name: index for index, name in config.id2label.items()}
    if label is None and len(labels) == 1:
        return 0
    if label not in labels:
        raise ValueError(f"its option `label` must name the output to reward, one of {', '.join(labels):.300}")
    return int(labels[label])


def _agree_on_padding(tokenizer: Any, config: Any) -> None:
    """A decoder scores the last token that is not its configuration's pad."""
    ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    config.pad_token_id = tokenizer.pad_token_id = next(id_ for id_ in ids if id_ is not None and id_ >= 0)
