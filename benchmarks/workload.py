"""The work that both trainers are given, and the arithmetic that it cannot do without."""

import random
import resource
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, RANK, BETA, RATE = 8, 16, 0.04, 1e-5
# grpoctl asks torch for huge pages by itself. TRL does not, so it is given them here.
ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "THP_MEM_ALLOC_ENABLE": "1"}


@dataclass(frozen=True)
class Shape:
    """In tokens. An observation includes the template's tokens around it."""

    prompt: int
    reply: int
    groups: int
    turns: int = 1
    observation: int = 0
    model: str = MODEL

    @property
    def completion(self) -> int:
        return self.turns * self.reply + (self.turns - 1) * self.observation


SHAPES = {
    "short-answers": Shape(256, 32, 2),
    "long-context": Shape(1024, 64, 1),
    "long-reasoning": Shape(64, 256, 1),
    "agent": Shape(256, 32, 1, turns=4, observation=64),
}


# Gemma 3 270M, and Qwen3.5 0.8B at half its width with a slightly narrower MLP. Both take MODEL's vocabulary.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 18,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "sliding_window": 512,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
}


def save_random_model(name: str, folder: Path) -> int:
    """Save it in bf16, as such models are published, with MODEL's tokenizer. Gives its number of parameters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    words = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    config = AutoConfig.for_model(
        vocab_size=len(tokenizer), tie_word_embeddings=True, **words, **heads, **RANDOM_MODELS[name]
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for key, weight in model.state_dict().items():
        # transformers' steps of 1.3 decay a state to denormal numbers within a chunk, which triples the delta rule's
        # time on Intel's processors. Mamba's own initialisation has steps from 0.001 to 0.1.
        if key.endswith("dt_bias"):
            weight.copy_(torch.logspace(-3, -1, len(weight)).expm1().log())
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


def untied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [random.Random(str(ids)).random() for ids in completion_ids]


def between_replies(observation: str) -> str:
    return f"<|im_end|>\n<|im_start|>user\n{observation}<|im_end|>\n<|im_start|>assistant\n"


def texts(shape: Shape, steps: int) -> dict[str, list[str]]:
    """Random words, so that replies part at once: the worst case for sharing prefixes."""
    from transformers import AutoTokenizer

    tokenizer, stream = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words = sorted(w[1:] for w in tokenizer.get_vocab() if w[0] == "Ġ" and w[1:].isascii() and w[1:].isalpha())

    def as_prompt(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def made(count: int, tokens: int, framed: Any) -> list[str]:
        found: list[str] = []
        while len(found) < count:
            text = " ".join(stream.choices(words, k=tokens - len(tokenizer.encode(framed("x"))) + 1))
            found += [text] if len(tokenizer.encode(framed(text))) == tokens else []
        return found

    observations = made(64, shape.observation, between_replies) if shape.turns > 1 else []
    return {"prompts": made(shape.groups * steps, shape.prompt, as_prompt), "observations": observations}


def necessary_flops(shape: Shape) -> float:
    """Each distinct token goes forward for sampling, the reference and the update, and backward once.

    Only matrix products count. The base is frozen, so its backward pass costs one forward pass; LoRA's and
    attention's cost two. No gradient goes to the embeddings, and the last layer's output and the logits are needed only
    where a token is sampled.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    width, inner, keys = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    keys_and_values = [(width, keys)] * 2
    others = [(width, width)] * 2 + [(width, inner)] * 3

    def linear(matrices: list[tuple[int, int]]) -> int:
        return 4 * sum(2 * a * b + 2 * RANK * (a + b) for a, b in matrices)

    tokens, sampled = shape.prompt + GROUP * shape.completion, GROUP * shape.turns * shape.reply
    pairs = shape.prompt**2 / 2 + GROUP * shape.completion * (shape.prompt + shape.completion / 2)
    layer = linear(keys_and_values + others) * tokens + 5 * 4 * width * pairs
    last = linear(keys_and_values) * tokens + linear(others) * sampled
    last += 5 * 4 * width * sampled * (shape.prompt + shape.completion / 2)
    to_embeddings = 2 * width * (width + 2 * keys) * tokens
    head = 4 * 2 * width * config.vocab_size * sampled
    return float(shape.groups * ((config.num_hidden_layers - 1) * layer + last - to_embeddings + head))


def matmul_rates() -> tuple[float, float]:
    """FLOPs a second in 50 products of 2,048-square matrices: the best, and the median."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrix, seconds = torch.randn(2048, 2048, device=device), []
    for _ in range(50):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds), 2 * 2048**3 / statistics.median(seconds)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
