"""How long grpoctl and TRL train, with the demo's settings, until held-out success on `extract` reaches 90%.

After each step both answer the same `val` tasks greedily. The clock is stopped for that, and for loading.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from step_time import apart
from workload import ENVIRONMENT, MODEL

TARGET, MOST_STEPS, VAL_TASKS = 0.9, 30, 32

Curve = list[tuple[float, float]]
"""Each step's seconds, and the success after it."""


class Reached(Exception):
    pass


def ours(folder: Path, seed: int) -> Curve:
    import grpoctl

    os.environ["GRPOCTL_HOME"] = str(folder / "home")
    seconds: list[float] = []
    successes: list[float] = []

    def watch(event: grpoctl.Progress) -> None:
        if event.stage == "Training" and event.metrics:
            seconds.append(event.metrics["step_seconds"])
        elif event.stage == "Validation" and event.done:
            successes.append(event.metrics["val/success"])
            if successes[-1] >= TARGET:
                raise Reached

    with suppress(Reached):
        settings = {"run.seed": seed, "eval.eval_steps": 1, "eval.val_tasks": VAL_TASKS, "train.steps": MOST_STEPS}
        grpoctl.train(settings, recipe="demo", config="", on_progress=watch)
    return list(zip(seconds, successes, strict=True))


def theirs(folder: Path, seed: int) -> Curve:
    import trl_side
    from datasets import Dataset
    from grpoctl.envs.extract import Extract
    from transformers import TrainerCallback
    from trl import GRPOTrainer

    from grpoctl import Message, Step, Task

    train, val = Extract().tasks("train"), Extract().tasks("val")[:VAL_TASKS]
    tokens = Extract.defaults["rollout.max_new_tokens"]
    curve: Curve = []

    def prompt(task: Task) -> list[dict[str, Any]]:
        return [message.to_dict() for message in Extract().reset(task)]

    def played(task: Task, reply: str) -> Step:
        env = Extract()
        env.reset(task)
        return env.step(Message("assistant", reply))

    def reward(completions: list[Any], place: list[int], **_: Any) -> list[float]:
        return [played(train[at], reply[0]["content"]).reward for at, reply in zip(place, completions, strict=True)]

    class Watch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, _: Any, __: Any, control: Any, model: Any, processing_class: Any, **___: Any) -> None:
            seconds, tokenizer = time.perf_counter() - self.began, processing_class
            framing = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
            inputs = tokenizer.apply_chat_template(list(map(prompt, val)), **framing).to(model.device)
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)
            replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            curve.append((seconds, sum(bool(step.success) for step in map(played, val, replies)) / len(val)))
            control.should_training_stop |= curve[-1][1] >= TARGET

    settings = {"max_completion_length": tokens, "learning_rate": 3e-4, "beta": 0.0, "max_steps": MOST_STEPS}
    rows = Dataset.from_list([{"prompt": prompt(task), "place": place} for place, task in enumerate(train)])
    config = trl_side.config(folder, 4, 8, seed=seed, **settings)
    GRPOTrainer(MODEL, reward, config, train_dataset=rows, peft_config=trl_side.lora(), callbacks=[Watch()]).train()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    os.environ.update(ENVIRONMENT | dict(os.environ))
    for seed in parser.parse_args().seeds:
        for name, function in {"grpoctl": "ours", "TRL": "theirs"}.items():
            with tempfile.TemporaryDirectory() as folder:
                curve, _ = apart("time_to_quality", function, Path(folder), seed)
            total, successes = sum(seconds for seconds, _ in curve), " ".join(f"{s:.0%}" for _, s in curve)
            ending = "reached" if curve[-1][1] >= TARGET else "did not reach"
            print(f"seed {seed}: {name} {ending} it in {len(curve)} steps, {total:.0f} s ({successes})", flush=True)


if __name__ == "__main__":
    main()
