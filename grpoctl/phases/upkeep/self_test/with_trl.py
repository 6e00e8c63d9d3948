"""The timed run again, by TRL's `GRPOTrainer` with transformers' generation."""

import itertools
import json
import time
import traceback
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import TrainerCallback

from ....core.settings import LoraSettings
from ....models.base import DTYPES
from .checks import Case, Outcome
from .random_models import folder_of, on_a_model
from .runs import GROUP, RATE, STEPS, noise, timed_workload, trl_result


def trl_config(
    folder: Path, device: str, dtype: str, group: int, groups: int, micro_batch: int, **settings: Any
) -> Any:
    """TRL set to do what grpoctl does in a step, without the gradient checkpointing that would slow it."""
    from trl import GRPOConfig

    return GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": DTYPES[dtype]},
        use_cpu=device == "cpu",
        bf16=dtype == "bf16",
        fp16=dtype == "fp16",
        gradient_checkpointing=False,
        num_generations=group,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=groups * group // micro_batch,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )


@on_a_model
def speed(case: Case) -> Outcome:
    try:
        ends = _step_ends(case)
    except Exception as error:  # TRL's failure or absence is not grpoctl's.
        return Outcome("skipped", f"TRL did not run ({type(error).__name__}).", traceback=traceback.format_exc())
    rate = timed_workload(case).sampled / min(end - start for start, end in itertools.pairwise(ends))
    trl_result(case).write_text(json.dumps(rate))
    return Outcome("ok", f"{rate:,.0f} tokens a second", {"tokens_per_second": rate})


def _step_ends(case: Case) -> list[float]:
    from datasets import Dataset
    from trl import GRPOTrainer

    work, ends = timed_workload(case), []

    class Watch(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {work.reply}
        return list(map(noise, completion_ids))

    lengths = {"max_completion_length": work.reply, "generation_kwargs": {"min_new_tokens": work.reply}}
    config = trl_config(
        Path(), case.device, case.dtype, GROUP, work.groups, GROUP, max_steps=STEPS, learning_rate=RATE, **lengths
    )
    ours = LoraSettings()
    lora = LoraConfig(r=ours.r, lora_alpha=int(ours.alpha), target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in work.prompts()])
    GRPOTrainer(str(folder_of(case)), reward, config, train_dataset=rows, peft_config=lora, callbacks=[Watch()]).train()
    return ends
