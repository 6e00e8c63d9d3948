"""TRL's side of the benchmarks, at its best settings."""

import json
import random
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import BETA, GROUP, RANK, RATE, Shape, between_replies, peak_memory, untied

from grpoctl.phases.upkeep.self_test.with_trl import trl_config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def lora() -> LoraConfig:
    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def config(folder: Path, groups: int, micro_batch: int, **settings: Any) -> GRPOConfig:
    return trl_config(folder, DEVICE, "fp32", GROUP, groups, micro_batch, **settings)


def fastest_micro_batch(shape: Shape) -> int:
    """By a forward and backward pass of that many rows, doubling while that fits and is faster for each row."""
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(shape.model, dtype=torch.float32), lora()).to(DEVICE)

    def seconds(rows: int) -> float:
        ids = torch.randint(1000, (rows, shape.prompt + shape.completion), device=DEVICE)
        began = time.perf_counter()
        model(ids, logits_to_keep=shape.completion + 1, use_cache=False).logits.logsumexp(-1).sum().backward()
        float(ids[0, 0])
        return (time.perf_counter() - began) / rows

    def twice_fits() -> bool:
        return DEVICE != "cpu" or 2.2 * peak_memory() < psutil.virtual_memory().total

    best, rows = min(seconds(1), seconds(1)), 1
    while rows < GROUP and twice_fits() and (taken := min(seconds(2 * rows), seconds(2 * rows))) < best:
        best, rows = taken, 2 * rows
    return rows


def step_bounds(shape: Shape, steps: int, folder: Path, micro_batch: int, continuous: bool) -> list[float]:
    """When the first step began, and when each ended."""
    times, texts = [], json.loads((folder / "texts.json").read_text())

    class Watch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Turn by turn through TRL's own generation, on the whole context each time, as its tool loop does."""
        tokenizer = trainer.processing_class
        starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        completions: list[list[int]] = [[] for _ in prompts]
        masks: list[list[int]] = [[] for _ in prompts]
        for left in reversed(range(shape.turns)):
            contexts = [start + completion for start, completion in zip(starts, completions, strict=True)]
            replies = trainer._generate_single_turn(contexts, None, {}, 1)[0]
            for completion, mask, reply in zip(completions, masks, replies, strict=True):
                shown = tokenizer.encode(between_replies(random.choice(texts["observations"]))) if left else []
                completion += reply + shown
                mask += [1] * len(reply) + [0] * len(shown)
        return {"prompt_ids": starts, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {shape.completion}
        return untied(completion_ids)

    forced = {"eos_token_id": -1} if continuous else {"min_new_tokens": shape.reply}
    settings = {"max_completion_length": shape.reply, "generation_kwargs": forced, "max_steps": steps}
    settings |= {"beta": BETA, "learning_rate": RATE, "use_transformers_continuous_batching": continuous}
    if continuous and DEVICE == "cpu":  # The defaults take most of the machine's memory, and twice the time.
        tuned = {"max_memory_percent": 0.1, "max_batch_tokens": 256, "page_size": 32}
        settings["transformers_continuous_batching_config"] = tuned
    GRPOTrainer(
        shape.model,
        reward,
        config(folder, shape.groups, micro_batch, **settings),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": t}]} for t in texts["prompts"]]),
        peft_config=lora(),
        callbacks=[Watch()],
        rollout_func=rollout if shape.turns > 1 else None,
    ).train()
    return times
