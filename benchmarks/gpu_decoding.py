"""Times the local sampler on a GPU, in bf16: by the plain step and by the compiled one.

The model has the shape of Qwen2.5-1.5B and random weights, so nothing is downloaded.
"""

import argparse
import sys
import time

import torch
from gpu_update import SHAPE
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config

from grpoctl.models.decoding.compiled import CompiledDecoder
from grpoctl.models.decoding.proof import prove_step
from grpoctl.models.devices.half_lora import compute_lora_in_base_precision
from grpoctl.models.network import Network
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.tree_sampler import TreeSampler


def tokens_a_second(sampler: TreeSampler, prompt: int, reply: int) -> float:
    prompts = torch.randint(9999, (8, prompt)).tolist()
    requests = [Request(n, prompts[n // 8], reply, n, Decoding()) for n in range(64)]
    began = time.perf_counter()
    with sampler.serving():
        for request in requests:
            sampler.submit(request)
        while not all(request.finished for request in requests):
            sampler.advance()
    return len(requests) * reply / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=500, help="for each of 8 groups")
    parser.add_argument("--reply", type=int, default=256, help="for each of a group's 8 episodes")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Skipped: this benchmark needs a GPU.")
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen2Config(num_hidden_layers=28, **SHAPE), dtype=torch.bfloat16)
    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).eval()
    compute_lora_in_base_precision(model)
    network, began = Network(model, torch.bfloat16), time.perf_counter()
    proof = prove_step(network)
    if proof.step.obstacle:
        sys.exit(f"The compiled step was dropped, because {proof.step.obstacle}.")
    print(f"Compiled and proven in {time.perf_counter() - began:.0f} s, {proof.gap:.2%} away from the plain step.")
    for name, decoder in {"plain": None, "compiled": CompiledDecoder(network, proof.step)}.items():
        first, later = (tokens_a_second(TreeSampler(network, decoder), **vars(arguments)) for _ in range(2))
        print(f"{name:8} {first:7,.0f} tokens a second in the first pass, {later:7,.0f} in the second")


if __name__ == "__main__":
    main()
