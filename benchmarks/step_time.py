"""Times whole training steps for grpoctl and for TRL's GRPOTrainer, in turn, each in a process of its own.

    python benchmarks/step_time.py [--shape short-answers] [--trl-micro-batches 2 8] [--steps 3]

A step is sampling, reward, the reference pass and the update, and for grpoctl also its registry and a checkpoint.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, RANK, BETA, RATE = 8, 16, 0.04, 1e-5


@dataclass(frozen=True)
class Shape:
    prompt: int
    reply: int
    groups: int


SHAPES = {"short-answers": Shape(256, 32, 2), "long-context": Shape(1024, 64, 1), "long-reasoning": Shape(64, 256, 1)}


def untied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [random.Random(str(ids)).random() for ids in completion_ids]


def prompts(shape: Shape, count: int) -> list[dict[str, Any]]:
    """Random words, so that replies part at once: the worst case for sharing prefixes."""
    from transformers import AutoTokenizer

    tokenizer, stream = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words = sorted(
        word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
    )

    def length(content: str) -> int:
        messages = [{"role": "user", "content": content}]
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    texts: list[str] = []
    while len(texts) < count:
        text = " ".join(stream.choices(words, k=shape.prompt - length("")))
        texts += [text] if length(text) == shape.prompt else []
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def run_grpoctl(shape: Shape, steps: int, folder: Path) -> list[float]:
    import grpoctl

    ends = []
    os.environ["GRPOCTL_HOME"] = str(folder / "home")
    settings = {
        "data": {"path": str(folder / "prompts.jsonl"), "holdout": 0},
        "reward.functions": [f"{__file__}:untied"],
        "model": {"name": MODEL, "dtype": "fp32"},
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "rollout": {"num_generations": GROUP, "max_new_tokens": shape.reply, "ignore_eos": True},
        "train": {"steps": steps, "groups_per_step": shape.groups, "learning_rate": RATE},
        "grpo.beta": BETA,
        "checkpoint.save_steps": 1,
    }

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            assert (event.metrics["reply_tokens"], event.metrics["groups_with_signal"]) == (shape.reply, shape.groups)
            ends.append(time.perf_counter())

    grpoctl.train(settings, config="", on_progress=watch)
    return ends


def run_trl(shape: Shape, steps: int, folder: Path, micro_batch: int) -> list[float]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        num_generations=GROUP,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.groups * GROUP // micro_batch,
        max_completion_length=shape.reply,
        generation_kwargs={"min_new_tokens": shape.reply},
        beta=BETA,
        learning_rate=RATE,
        max_steps=steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = Dataset.from_list([json.loads(row) for row in (folder / "prompts.jsonl").read_text().splitlines()])
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(MODEL, untied, config, train_dataset=rows, peft_config=lora, callbacks=[Watch()]).train()
    return ends


def measure(arguments: argparse.Namespace) -> None:
    """In the child: the first step is the warm-up."""
    shape, steps, folder = SHAPES[arguments.shape], arguments.steps + 1, Path(arguments.folder)
    ends = run_trl(shape, steps, folder, arguments.side) if arguments.side else run_grpoctl(shape, steps, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    (folder / "result.json").write_text(json.dumps({"seconds": [b - a for a, b in pairwise(ends)], "peak": peak}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="short-answers")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", default=[2, 8], help="none: time grpoctl alone")
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if arguments.side is not None:
        measure(arguments)
        return
    shape, ours = SHAPES[arguments.shape], None
    print(f"{arguments.shape}: {shape.groups} groups of {GROUP}, {shape.prompt} + {shape.reply} tokens")
    with tempfile.TemporaryDirectory() as folder:
        rows = prompts(shape, shape.groups * (arguments.steps + 1))
        Path(folder, "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for side in [0, *arguments.trl_micro_batches]:
            command = [sys.executable, __file__, *sys.argv[1:], "--side", str(side), "--folder", folder]
            subprocess.run(command, check=True, stdout=sys.stderr)
            result = json.loads(Path(folder, "result.json").read_text())
            median = statistics.median(result["seconds"])
            ours = ours or median
            name = f"TRL, micro-batch {side}" if side else "grpoctl"
            each = " ".join(f"{seconds:.1f}" for seconds in result["seconds"])
            print(
                f"{name:20} {median:6.1f} s a step ({each}), {median / ours:.2f}x, peak {result['peak'] / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
