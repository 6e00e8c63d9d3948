"""The estimate against what autograd keeps, sizes from free memory, and running out of it."""

from functools import partial

import pytest
import torch
from meta_device import on_meta, watching
from peft import LoraConfig, get_peft_model
from rollout.rig import assert_same, groups_of, load, make_learner, rows_of, take_gradient, tokens, update
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from grpoctl.core.errors import RunError
from grpoctl.core.settings import TrainSettings, WarmStartSettings
from grpoctl.learning.learner import Learner
from grpoctl.learning.objectives.dpo import Dpo
from grpoctl.learning.objectives.sft import Sft
from grpoctl.models.devices.footprint import Sizes, cached_numbers, footprint
from grpoctl.models.devices.half_lora import compute_lora_in_base_precision
from grpoctl.models.devices.watch import saved_bytes
from grpoctl.models.logprobs import CHUNK_LOGITS
from grpoctl.models.prefix.attention import IMPLEMENTATIONS, NewNodes
from grpoctl.models.prefix.tree import PrefixTree

SHAPES = {  # Qwen2.5-1.5B, Qwen3-0.6B and SmolLM2-135M.
    "qwen2": {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2},
    "qwen3": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8},
    "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    "qwen3_moe": {},  # These have the defaults of their configurations.
    "gemma3_text": {},
    "qwen3_5_text": {},
}
ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def kept_by_a_layer(kind, rank, count):
    """The bytes that a second layer adds, in bf16, as measured and as estimated. Fake tensors take fused kernels."""
    measured, estimated = [], []
    for layers in (1, 2):
        config = AutoConfig.for_model(kind, vocab_size=8, num_hidden_layers=layers, **SHAPES[kind])
        config._attn_implementation, tree = IMPLEMENTATIONS["sdpa"], PrefixTree()
        tree.extend([], [0] * count)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if rank else torch.float32)
            if rank:
                get_peft_model(model, LoraConfig(r=rank, target_modules=r".*(?<!experts)\.\w*_proj\w*"))
                compute_lora_in_base_precision(model)
        estimated.append(footprint(model, 2, rank).bytes_for(Sizes(count, 0, False)))
        with FakeTensorMode(), torch.autocast("cpu", enabled=not rank, cache_enabled=False):
            for module in model.modules():
                for held in (module._parameters, module._buffers):
                    held |= {k: fake_like(tensor) for k, tensor in held.items() if tensor is not None}
            ids, mask = torch.zeros(1, count, dtype=torch.long), torch.ones(1, 1, 1, 1, dtype=torch.bool)
            mask = {"linear_attention": None} if kind == "qwen3_5_text" else mask
            forward = partial(model.model, ids, mask, use_cache=False, new_nodes=[NewNodes(tree)])
            measured.append(saved_bytes(forward, model.parameters()))
    return measured[1] - measured[0], estimated[1] - estimated[0]


def fake_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)


@pytest.mark.parametrize(("kind", "rank"), [("qwen2", 16), ("qwen3", 64), ("llama", 16), ("qwen3", 0)])
def test_the_estimate_is_what_autograd_keeps_in_real_shapes(kind, rank):
    measured, estimated = kept_by_a_layer(kind, rank, 8192)
    assert estimated == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_the_estimate_is_near_for_experts_more_norms_and_the_delta_rule(kind):
    measured, estimated = kept_by_a_layer(kind, 16, 256)
    assert estimated == pytest.approx(measured, rel=0.1)


def test_layers_may_differ_in_shape():
    text = AutoConfig.for_model("gemma4_text")
    widths = [layer.num_key_value_heads * layer.head_dim for layer in text.per_layer_config]
    assert len(set(widths)) > 1 and cached_numbers(text) == 2 * sum(widths)


def test_on_a_gpu_a_lora_keeps_no_fp32_copy_of_an_input(tiny_models):
    policy, saved = on_meta(tiny_models(intermediate_size=200)), []
    with watching(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        policy.network.logprobs([(tokens(31), [30])])
    assert {tensor.dtype for tensor in saved if tensor.shape[-2:] == (30, 200)} == {torch.bfloat16}
    assert {weight.dtype for weight in policy.trainable.values()} == {torch.float32}


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05), ("fp16", 0.01)])
def test_a_lora_in_its_bases_precision_gives_pefts_gradient(tiny_model, dtype, tolerance):
    policy, gradients = load(tiny_model, share=False, dtype=dtype), []
    for _ in range(2):
        policy.network.logprobs(rows_of(groups_of([[0, 1]])[0])).sum().backward()
        gradients.append(take_gradient(policy.trainable))
        compute_lora_in_base_precision(policy.network.model)
    assert_same(*gradients, tolerance)


def passes_of(learner, groups, free):
    network, passes = learner.policy.network, []
    network.grow = lambda nodes, wanted, grow=network.grow: passes.append(nodes[0].size) or grow(nodes, wanted)
    with watching(free):
        update(learner, groups, 1e-3, 0)
    return passes


def test_micro_batches_the_heads_chunks_and_checkpointing_follow_free_memory(tiny_models):
    folder, groups = tiny_models(intermediate_size=2**15, num_hidden_layers=2), groups_of([[0, 1]] * 2, (101, 200))
    chosen = {}
    for free in (80e9, 9e8, 4e8):  # A token takes 0.8 MB.
        learner = make_learner(on_meta(folder))
        passes, network = passes_of(learner, groups, free), learner.policy.network
        chosen[free] = len(passes), network.chunk_logits, network.checkpointing
    assert chosen == {80e9: (1, 2**27, False), 9e8: (2, CHUNK_LOGITS, False), 4e8: (4, CHUNK_LOGITS, True)}
    assert len(passes_of(make_learner(on_meta(folder), micro_batch_tokens=5000), groups, 9e8)) == 1


def failing(learner, fails, error):
    """Make a pass raise `error` where `fails(its number, its rows)`. Gives the list of each pass's rows."""
    logprobs, passes = learner.policy.network.logprobs, []

    def limited(rows, *arguments):
        passes.append(len(rows))
        if fails(len(passes), rows):
            raise error
        return logprobs(rows, *arguments)

    learner.policy.network.logprobs = limited
    return passes


def test_a_failure_at_any_pass_of_an_update_changes_no_metric(tiny_model):
    """The passes are the reference's, the old log-probs' and those of four optimiser steps."""
    policy, groups = load(tiny_model), groups_of([[0, 1, 2, 3], [3, 1, 0, 2]], (9, 5))
    start = {name: weight.detach().clone() for name, weight in policy.trainable.items()}
    settings = {"mini_batches": 2, "num_iterations": 2, "micro_batch_tokens": 18, "adam_epsilon": 0.01}

    def metrics_with(failure):
        policy.assign(start)
        passes = failing(learner := make_learner(policy, **settings), lambda n, _: n == failure, ERRORS[failure % 3])
        result = update(learner, groups, 0.05, 0.1)
        del policy.network.logprobs
        return result, passes

    expected, passes = metrics_with(0)
    assert passes == [2] * 14 and expected["clipped"] > 0
    for failure in range(1, 15):
        assert metrics_with(failure)[0] == pytest.approx(expected, rel=1e-3), failure


def warm_learner(kind, folder, lengths, **settings):
    pairs = [[[(tokens(size, n, side), range(2, size))] for side in range(2)] for n, size in enumerate(lengths)]
    objective = Dpo(pairs, WarmStartSettings()) if kind == "dpo" else Sft([pair[:1] for pair in pairs])
    return Learner(load(folder), objective, TrainSettings(**settings))


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_warm_start_survives_any_devices_way_to_run_out_of_memory(tiny_model, kind):
    expected = warm_learner(kind, tiny_model, [9] * 4).update(range(4), 0.01).metrics
    with pytest.raises(RuntimeError) as on_a_cpu:
        torch.empty(2**60, dtype=torch.int8)
    for error in [*ERRORS, on_a_cpu.value]:
        failing(learner := warm_learner(kind, tiny_model, [9] * 4), lambda _, rows: len(rows) > 2, error)
        assert learner.update(range(4), 0.01).metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_one_long_example_turns_on_checkpointing_and_leaves_the_others_together(tiny_model):
    learner = warm_learner("sft", tiny_model, [9, 9, 9, 200], micro_batch_tokens=100)
    network = learner.policy.network
    passes = failing(learner, lambda _, rows: len(rows[0][0]) > 100 and not network.checkpointing, ERRORS[0])
    learner.update(range(4), 0.01)
    assert passes == [3, 1, 3, 1]


def test_with_nothing_left_to_try_the_run_fails_with_a_cure_and_other_errors_pass(tiny_model):
    failing(learner := warm_learner("dpo", tiny_model, [9, 9]), lambda *_: True, ERRORS[0])
    with pytest.raises(RunError, match=r"single example of 16 tokens.*max_context"):
        learner.update(range(2), 0.01)
    assert not learner.policy.network.checkpointing  # It saves nothing in the reference's pass.
    failing(learner := warm_learner("sft", tiny_model, [9, 9]), lambda *_: True, RuntimeError("another"))
    with pytest.raises(RuntimeError, match="another"):
        learner.update(range(2), 0.01)


def test_no_room_for_the_optimisers_state_or_the_weights_fails_the_run_with_a_cure(tiny_model, monkeypatch):
    learner = warm_learner("sft", tiny_model, [9])
    monkeypatch.setattr(torch.optim.AdamW, "_init_group", lambda *_: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(RunError, match="optimiser's state"):
        learner.update([0], 0.01)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(RunError, match="--load-in-4bit"):
        load(tiny_model)


@pytest.mark.parametrize(("rank", "gathers"), [(0, True), (1, False)])
def test_under_fsdp2_only_the_first_process_gathers_the_state(tiny_model, rank, gathers):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from grpoctl.models.sharding import joined

    torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        like = DTensor.from_local(part := torch.ones(3, 5), init_device_mesh("cpu", (2,)), [Shard(0)])
        assert joined(part, like).numel() == 30 * gathers
    finally:
        torch.distributed.destroy_process_group()
