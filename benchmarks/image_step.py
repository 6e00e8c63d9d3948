"""Times whole training steps on pictures, for grpoctl and for TRL's GRPOTrainer, each in a process of its own.

Every group has a picture that no earlier step showed, of one tile, so grpoctl reuses nothing between steps.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image
from step_time import apart
from workload import BETA, ENVIRONMENT, RANK, RATE, untied

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without `size` the processor scales each picture up and down again, which TRL would pay for in every episode.
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
QUESTION = "Describe this picture."
LANGUAGE_MODEL = r"model\.text_model\..*_proj"


def write_rows(folder: Path, count: int) -> None:
    for number in range(count):
        Image.frombytes("RGB", (512, 512), random.Random(number).randbytes(3 * 512**2)).save(folder / f"{number}.png")
    rows = [{"prompt": QUESTION, "image": f"{number}.png"} for number in range(count)]
    (folder / "rows.json").write_text(json.dumps(rows))


def ours(options: argparse.Namespace, folder: Path) -> list[float]:
    import grpoctl

    os.environ["GRPOCTL_HOME"], ends = str(folder / "home"), []
    settings = {
        "data": {"path": str(folder / "rows.json"), "holdout": 0},
        "reward.functions": [f"{Path(__file__).with_name('workload.py')}:untied"],
        "model": {"name": options.model, "dtype": "fp32", "processor_kwargs": ONE_TILE},
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "rollout": {"num_generations": options.group, "max_new_tokens": options.reply, "ignore_eos": True},
        "train": {"steps": options.steps + 1, "groups_per_step": options.groups, "learning_rate": RATE, "guard": False},
        "grpo.beta": options.beta,
        "checkpoint.save_steps": 1,
    }

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            assert (event.metrics["reply_tokens"], event.metrics["groups_with_signal"]) == (
                options.reply,
                options.groups,
            )
            ends.append(time.perf_counter())

    grpoctl.train(settings, config="", on_progress=watch)
    return ends


def trls(options: argparse.Namespace, folder: Path) -> list[float]:
    import datasets
    import torch
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOTrainer

    from grpoctl.phases.upkeep.self_test.with_trl import trl_config

    ends = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {options.reply}
        return untied(completion_ids)

    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "image": str(folder / row["image"])}
        for row in json.loads((folder / "rows.json").read_text())
    ]
    processor = AutoProcessor.from_pretrained(options.model, **ONE_TILE)
    # TRL fails on a reply that holds the image's placeholder.
    forced = {"min_new_tokens": options.reply, "suppress_tokens": [processor.image_token_id]}
    settings = {"max_completion_length": options.reply, "generation_kwargs": forced, "max_steps": options.steps + 1}
    settings |= {"beta": options.beta, "learning_rate": RATE}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    GRPOTrainer(
        options.model,
        reward,
        trl_config(folder, device, "fp32", options.group, options.groups, options.trl_micro_batch, **settings),
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        processing_class=processor,
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=LANGUAGE_MODEL, task_type="CAUSAL_LM"),
        callbacks=[Watch()],
    ).train()
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="of the type idefics3")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--group", type=int, default=8, help="episodes in each")
    parser.add_argument("--reply", type=int, default=16, help="tokens")
    parser.add_argument("--beta", type=float, default=BETA)
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    medians = []
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder), options.groups * (options.steps + 1))
        for name, side in (("grpoctl", "ours"), ("TRL", "trls")):
            ends, peak = apart("image_step", side, options, Path(folder))
            medians.append(statistics.median(seconds := [later - earlier for earlier, later in pairwise(ends)]))
            each = " ".join(f"{value:.1f}" for value in seconds)
            print(f"{name:8} {medians[-1]:6.1f} s ({each}), peak {peak / 1e9:.2f} GB", flush=True)
    print(f"TRL takes {medians[1] / medians[0]:.2f} times as long.")


if __name__ == "__main__":
    main()
