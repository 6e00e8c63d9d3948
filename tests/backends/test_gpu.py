import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from rollout.rig import episode, rows_of

import grpoctl
from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.models.base import describe_base
from grpoctl.models.policy import Policy
from grpoctl.phases.upkeep.self_test.runner import self_test

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(folder, dtype):
    settings = ModelSettings(name=folder, device="cuda", dtype=dtype)
    return Policy(describe_base(settings), settings, None, LoraSettings())


def test_the_self_test_passes_with_time_for_every_check():
    result = self_test("cuda", budget=7200)
    print(json.dumps(result, indent=1))
    assert result["passed"] and not result["left_out"]


def test_32000_tokens_take_less_memory_than_a_dense_mask_would(tiny_models):
    policy = on_gpu(tiny_models(max_position_embeddings=40_000), "bf16")
    torch.cuda.reset_peak_memory_stats()
    policy.network.logprobs(rows_of([episode(0, (24_000, 4000), sample=n) for n in range(2)])).sum().backward()
    assert torch.cuda.max_memory_allocated() < 32_000**2


def test_a_tiny_model_learns_in_bf16_despite_little_memory(cli, letters, write):
    write("letters.jsonl", "".join(f'{{"prompt": "{n} {"word " * 300}"}}\n' for n in range(60)))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.5e8 / torch.cuda.mem_get_info()[1])
    try:
        options = ["--sampler", "local", "--steps", 16, "--learning-rate", 0.02, "--holdout", 0.2]
        assert cli.json("train", *letters, *options)["difference"]["verdict"] == "better"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("sampler", "loader"), [("local", "transformers"), ("vllm", "transformers"), ("local", "unsloth")]
)
def test_the_demo_task_is_learnt(home, sampler, loader):
    for library in {sampler, loader} & {"vllm", "unsloth"}:
        if not find_spec(library):
            pytest.skip(f"needs {library}")
    # A process of its own, since Unsloth patches transformers for good.
    options = ["--recipe", "demo", "--sampler", sampler, "--loader", loader]
    subprocess.run([sys.executable, "-m", "grpoctl", "train", *options], check=True)
    assert grpoctl.show("run1")["result"]["test"]["success_rate"] > 0.85
