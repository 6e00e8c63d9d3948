"""Times the update of one long group on a GPU, in bf16: by FlexAttention, by blocks, and row by row.

The model has the shape of Qwen2.5-1.5B and random weights, so nothing is downloaded.
"""

import argparse
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config
from transformers.modeling_layers import GradientCheckpointingLayer

from grpoctl.models.network import Network

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=16_000)
    parser.add_argument("--reply", type=int, default=2_000, help="for each of 8 episodes")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Skipped: this benchmark needs a GPU.")
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen2Config(num_hidden_layers=28, **SHAPE), dtype=torch.bfloat16)
    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).eval()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    network = Network(model, torch.bfloat16)
    for module in model.modules():
        module.training = isinstance(module, GradientCheckpointingLayer)
    prompt, wanted = torch.randint(9999, (arguments.prompt,)).tolist(), range(arguments.reply)
    replies = torch.randint(9999, (8, arguments.reply)).tolist()
    rows = [(prompt + reply, [arguments.prompt + place for place in wanted]) for reply in replies]
    paths = {"FlexAttention": (True, network.flex_from), "blocks": (True, None), "row by row": (False, None)}
    for name, (network.shares_prefixes, network.flex_from) in paths.items():
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):  # The first compiles.
            began = time.perf_counter()
            for part in [rows] if network.shares_prefixes else [[row] for row in rows]:
                network.logprobs(part).sum().backward()
            torch.cuda.synchronize()
        print(f"{name:14} {time.perf_counter() - began:6.2f} s, peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
