"""The base model: first all that can be known without its weights, then the weights."""

import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from ..core.errors import UsageError, import_extra
from ..core.images import FAMILIES
from ..core.progress import log
from ..core.settings import ModelSettings
from .devices.room import needing_memory
from .unsloth_loader import load_with_unsloth
from .vision import Vision, open_vision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Base:
    """A base model, unloaded. `revision` is a Hub commit. With `added_tokens`, the tokenizer is an adapter's.

    `vision` is its image processor, or why it cannot be shown images.
    """

    name: str
    revision: str | None
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    added_tokens: bool = False
    vision: Vision | str = "the model reads only text."

    @property
    def context_limit(self) -> int:
        return int(getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**20)

    @property
    def has_vision_tower(self) -> bool:
        """Whether its image encoder is loaded with it, which holds also where it is shown no images."""
        return self.config.model_type in FAMILIES

    def save_processing(self, folder: Path) -> None:
        """Save what a whole model needs beside its weights."""
        if isinstance(self.vision, Vision):
            self.vision.processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def describe_base(settings: ModelSettings, start: Path | None = None) -> Base:
    """Read the configuration and the tokenizer, which is that of the adapter in `start` if it has added tokens."""
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    name, revision = settings.name or "", settings.revision
    source = {"revision": revision, "trust_remote_code": settings.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        if not Path(name).is_dir() and isinstance(
            cached := try_to_load_from_cache(name, "config.json", None, revision), str
        ):
            source["revision"] = revision = Path(cached).parent.name
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        cure = (
            "Pass --trust-remote-code." if "trust_remote_code" in str(error) else "Give --model a Hub id or a folder."
        )
        raise UsageError(f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}\n{cure}") from error
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        cache_argument(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    vision = open_vision(name, config, source, settings.processor_kwargs)
    if isinstance(vision, Vision):
        tokenizer.chat_template = vision.processor.chat_template or tokenizer.chat_template
        vision = vision if settings.loader == "transformers" else "unsloth is shown none. Leave out model.loader."
    if own := start and _adapter_tokenizer(start, tokenizer, settings):
        tokenizer = own
    if settings.chat_template:
        tokenizer.chat_template = Path(settings.chat_template).read_text(encoding="utf-8-sig")
    if not tokenizer.chat_template:
        raise UsageError(f"{name} has no chat template. Use an instruction-tuned model, or give --chat-template FILE.")
    try:
        declared = transformers.GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
    except OSError:
        declared = getattr(config.get_text_config(), "eos_token_id", None)
    stops = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    return Base(name, revision, config, tokenizer, frozenset(stops - {None}), bool(own), vision)


def _adapter_tokenizer(folder: Path, usual: Any, settings: ModelSettings) -> Any:
    """An adapter's tokenizer, if it has tokens that its base lacks. TRL saves a plain copy with every adapter."""
    if not (folder / "adapter_config.json").exists() or not any((folder / name).exists() for name in VOCABULARIES):
        return None
    try:
        own = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare ones.
        raise UsageError(
            f"Cannot load the tokenizer in {folder}: {str(error).strip().splitlines()[0]}\n"
            "Save it there again, or remove its files to use the base's."
        ) from error
    own.chat_template = own.chat_template or usual.chat_template
    return None if own.get_vocab().items() <= usual.get_vocab().items() else own


def body(model: Any) -> Any:
    """The model without its head. Llama 4's text model gives itself as its `base_model`."""
    return model.model if model.base_model is model else model.base_model


def text_body(model: Any) -> Any:
    """The language model of a multimodal model, without its head. Of any other model, its body."""
    inner = body(model)
    return next((getattr(inner, name) for name in ("language_model", "text_model") if hasattr(inner, name)), inner)


def vision_modules(model: Any) -> set[str]:
    """The names of a multimodal model's modules outside its language model: towers, projectors, and all in them."""
    inner, text = body(model), text_body(model)
    beside = {module for child in inner.children() if child is not text for module in child.modules()}
    return {name for name, module in model.named_modules() if module in beside} if text is not inner else set()


def cache_argument(model: Any) -> str:
    """The name under which a model, or its class, takes its cache."""
    accepted = inspect.signature(model.forward).parameters
    if name := next((name for name in ("cache", "past_key_values", "cache_params") if name in accepted), None):
        return name
    raise UsageError(
        f"grpoctl cannot sample from {model.config_class.model_type} models, which take no transformers cache. "
        "Give --model another architecture."
    )


@needing_memory("The model's weights do not fit in memory. Free the device, or use --load-in-4bit or a smaller model.")
def load_weights(base: Base, settings: ModelSettings, folder: Path | None = None, train_all: bool = False) -> Any:
    """The base, or the fully trained copy of it in `folder`. Weights that will all train are held in fp32."""
    if settings.loader == "unsloth":
        source = (str(folder), None) if folder else (base.name, base.revision)
        model = load_with_unsloth(*source, settings, DTYPES[settings.dtype], base.context_limit, train_all)
        return model.eval().requires_grad_(False)
    options: dict[str, Any] = {"dtype": torch.float32 if train_all else DTYPES[settings.dtype]}
    if settings.load_in_4bit:
        import_extra("bitsandbytes", "quant")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPES[settings.dtype]
        )
    loader = transformers.AutoModelForImageTextToText if base.has_vision_tower else transformers.AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(
            folder or base.name,
            revision=None if folder else base.revision,
            trust_remote_code=settings.trust_remote_code,
            # By number, since the loader's threads do not share this one's current device.
            device_map={"": torch.cuda.current_device() if settings.device == "cuda" else settings.device},
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the weights of {base.name}: {str(error).strip().splitlines()[0]}") from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{base.name} lacks {len(missing)} weights, such as {missing[0]}, which would be random.")
    if settings.load_in_4bit:
        _prepare_quantised(model)
    return model.eval().requires_grad_(False)


def _prepare_quantised(model: Any) -> None:
    layers = [layer for layer in model.modules() if type(layer).__name__ == "Linear4bit"]
    for layer in layers:
        # On some CPUs bitsandbytes repacks a layer at its first inference, into a form that cannot be trained through.
        layer.support_avx512bf16_for_cpu = False
    share = sum(layer.in_features * layer.out_features for layer in layers) / model.num_parameters()
    log.info(f"{share:.0%} of the weights are quantised to NF4. Embeddings and fused experts never are.")
