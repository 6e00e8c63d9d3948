"""Two processes under torchrun against one. After a step without clipping, AdamW's first moment is the gradient."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from rollout.rig import assert_same, flat
from safetensors.torch import load_file

import grpoctl

# Each episode is a micro-batch, so the processes make different numbers of passes.
SHARED = {
    "env.name": "uneven.py:Uneven",
    "rollout": {"num_generations": 3, "max_new_tokens": 4},
    "train": {"groups_per_step": 3, "learning_rate": 0.05, "adam_epsilon": 0.01, "max_grad_norm": 0, "steps": 1},
    "train.micro_batch_tokens": 1,
    "eval": {"val_tasks": 1, "test_tasks": 2},
}
CASES = {
    "lora": {"grpo.beta": 0.1, "grpo.mini_batches": 2, "train.gradient_checkpointing": True},
    "idle": {"env.args.scored": 1},
    "distill": {"env.args.scored": 1, "distill": {"source": "source", "weight": 0.5}},
    "full": {"lora.enabled": False, "grpo.beta": 0.1, "env.args.scored": 1, "train.max_grad_norm": 0.01},
    "overshoot": {"lora.enabled": False, "train.learning_rate": 1.0},
}
UNEVEN = """
    from grpoctl import Env, Message, Step, Task

    class Uneven(Env):
        def __init__(self, scored=3):
            self.scored = scored

        def tasks(self, split):
            return [Task(f"{split}{n}", seed=n) for n in range(3)]

        def reset(self, task):
            self.paid = task.seed < self.scored
            return [Message("user", task.id * (1 + task.seed))]

        def step(self, reply):
            return Step(reward=self.paid * sum(map(ord, reply.content)) % 7, done=True)
"""
SCRIPT = """
    import gc, json, sys
    import grpoctl

    for name, settings in json.loads(sys.argv[1]).items():
        grpoctl.train(settings, name=name)
        grpoctl.resume(name, steps=settings["train"]["steps"] + 1)
        gc.collect()
        gc.freeze()  # Later runs' collections then skip the libraries.
"""


def test_two_processes_give_the_gradient_of_one_and_resume(home, write, tiny_model, tiny_models):
    shutil.copytree(tiny_models("qwen2"), "source")
    write("uneven.py", UNEVEN)
    runs = {
        f"{case}-{sharding}": SHARED | changes | {"model.name": tiny_model, "train.sharding": sharding}
        for case, changes in CASES.items()
        for sharding in ("ddp", "fsdp2")
    }
    lagging = {"model.name": tiny_model, "train": SHARED["train"] | {"steps": 3, "lag": 1}, "grpo.beta": 0.1}
    runs["lag-ddp"] = SHARED | lagging
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [*launcher, write("script.py", SCRIPT), json.dumps(runs)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=900
    )
    assert done.returncode == 0, done.stderr[-5000:]
    for case in CASES:
        grpoctl.train(runs[f"{case}-ddp"], name=case)
        grpoctl.resume(case, steps=2)
        alone = grpoctl.show(case)
        assert alone["metrics"]["groups_with_signal"][0][1] == CASES[case].get("env.args.scored", 3)
        assert case != "overshoot" or alone["metrics"]["step_scale"][0][1] < 1
        for name in (f"{case}-ddp", f"{case}-fsdp2"):
            for step in (1, 2):
                states = [load_file(home / f"runs/{run}/states/step-{step}.safetensors") for run in (name, case)]
                assert_same(*(flat(state[key] for key in sorted(state) if key.endswith("exp_avg")) for state in states))
            together = grpoctl.show(name)
            assert together["result"]["test"] == alone["result"]["test"]
            for metric in {"grad_norm", "loss", "kl", "step_scale"} & alone["metrics"].keys():
                assert dict(together["metrics"][metric]) == pytest.approx(dict(alone["metrics"][metric]), 1e-4, 1e-6)
    grpoctl.train(SHARED | lagging | {"train": lagging["train"] | {"steps": 4}}, name="lag")
    states = [load_file(home / f"runs/{run}/states/step-4.safetensors") for run in ("lag-ddp", "lag")]
    assert_same(*(flat(state[key] for key in sorted(state) if key.endswith("exp_avg")) for state in states), 1e-4)
