"""Models with random weights, saved in the working folder so that they load as any other does."""

import functools
import gc
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from ....core.settings import LoraSettings, ModelSettings, Settings
from ....models.base import Base, describe_base
from ....models.devices.room import free_memory
from ....models.memory import estimate
from ....models.policy import Policy
from .checks import Case, Outcome, Shape, Skipped, gb

P = ParamSpec("P")

SHORT_PASS = 600  # Tokens. No check can do with less.
SPARE_DISK = 2e9
SPECIAL = ["<|im_end|>", "<|im_start|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def on_a_model(check: Callable[Concatenate[Case, P], Outcome]) -> Callable[..., Outcome]:
    """Give a check an empty device and its model's files, or skip it with the reason."""

    @functools.wraps(check)
    def prepared(case: Case, *args: P.args, **kwargs: P.kwargs) -> Outcome:
        _forget_compiled(case.shape.hidden_size, case.dtype)
        free_device(case)
        _require_support(case)
        if not (folder_of(case) / "config.json").exists():
            _save(case.shape, folder_of(case), case.device)
        outcome = check(case, *args, **kwargs)
        if case.device == "cuda":
            torch.cuda.synchronize()  # A kernel's error shows late, and belongs to this check.
        return outcome

    return prepared


def free_device(case: Case) -> None:
    if case.device != "cpu":
        gc.collect()
        getattr(torch, case.device).empty_cache()


def require_room(case: Case, tokens: int) -> None:
    """Skip the check unless `doctor` expects a pass of `tokens` to fit without gradient checkpointing."""
    if case.device == "cpu":
        return
    free = free_memory(torch.device(case.device))
    memory = estimate(config_of(case.shape), Settings(model=model_settings(case)), tokens, free)
    if memory.gradient_checkpointing:
        raise Skipped(f"{gb(memory.weights)} of weights and a pass of {tokens} tokens do not fit in {gb(free)}.")


def folder_of(case: Case) -> Path:
    return Path("models", case.shape.name.replace("/", "-")).resolve()


def model_settings(case: Case, trees: bool = True) -> ModelSettings:
    chosen = {"device": case.device, "dtype": case.dtype, "load_in_4bit": case.quantised, "share_prefixes": trees}
    return ModelSettings.model_validate({"name": str(folder_of(case)), **chosen})


def base_of(case: Case) -> Base:
    return _described(str(folder_of(case)))


def load_policy(case: Case, trees: bool = True) -> Policy:
    return Policy(base_of(case), model_settings(case, trees), None, LoraSettings())


def random_ids(case: Case, count: int, seed: int) -> list[int]:
    return torch.randint(case.shape.vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def config_of(shape: Shape) -> Any:
    sizes = {name: size for name, size in asdict(shape).items() if name != "name"}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return Qwen3Config(
        **sizes, max_position_embeddings=40_960, rope_parameters=rope, tie_word_embeddings=True, eos_token_id=0
    )


@functools.cache
def _described(folder: str) -> Base:
    return describe_base(ModelSettings(name=folder))


@functools.lru_cache(1)
def _forget_compiled(*kind_of_model: object) -> None:
    """Runs when the kind of model changes. torch compiles a function for only eight, which no real run exceeds."""
    torch.compiler.reset()


def _require_support(case: Case) -> None:
    if case.quantised and not find_spec("bitsandbytes"):
        raise Skipped("bitsandbytes is not installed.")
    if case.quantised and case.device == "mps":
        raise Skipped("4-bit weights do not run on Apple's GPU.")
    if case.dtype == "bf16" and case.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Skipped("This GPU has no bf16.")
    require_room(case, SHORT_PASS)


def _save(shape: Shape, folder: Path, device: str) -> None:
    """Draw the weights on the device and save them in bf16, so that the host holds only one layer at a time."""
    config = config_of(shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shutil.rmtree(folder, ignore_errors=True)  # An earlier child may have died half-way.
    folder.mkdir(parents=True)
    size, free = 2 * model.num_parameters(), shutil.disk_usage(folder).free
    if size + SPARE_DISK * (device != "cpu") > free:
        raise Skipped(f"Its weights take {gb(size)}, and the temporary folder has {gb(free)} free. Set TMPDIR.")
    generator = torch.Generator(device).manual_seed(0)
    files: dict[str, str] = {}
    for part, weights in groupby(model.named_parameters(), key=lambda pair: ".".join(pair[0].split(".")[:3])):
        tensors = {name: _drawn(weight.shape, generator) for name, weight in weights}
        save_file(tensors, folder / f"{part}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{part}.safetensors")
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _tokenizer(shape.vocab_size).save_pretrained(folder)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # Last, as it marks the folder as whole.


def _drawn(size: torch.Size, generator: torch.Generator) -> Tensor:
    """Weights that keep activations and logits near 1 at any width."""
    if len(size) == 1:
        return torch.ones(size, dtype=torch.bfloat16)
    noise = torch.randn(size, generator=generator, device=generator.device, dtype=torch.bfloat16)
    return noise.mul_(size[1] ** -0.5).cpu()


def _tokenizer(size: int) -> Any:
    """A token for each byte of a text. The other ids can only be sampled."""
    words = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"w{number}" for number in range(len(words), size)]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    end = SPECIAL[0]
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, pad_token=end, chat_template=TEMPLATE)
