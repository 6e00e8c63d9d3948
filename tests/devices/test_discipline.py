"""What a GPU would show, on the `meta` device: no call mixes devices, and the host seldom waits."""

from collections import Counter

import pytest
import torch
from meta_device import on_meta, watching
from rollout.rig import groups_of, make_learner, tokens, update
from rollout.test_sampling_memory import pooled
from safetensors.torch import load_file

from grpoctl.core.settings import TrainSettings, WarmStartSettings
from grpoctl.learning.learner import Learner
from grpoctl.learning.objectives.dpo import Dpo
from grpoctl.learning.objectives.sft import Sft
from grpoctl.models.devices.watch import MixedDevices
from grpoctl.models.prefix.flex import FlexTree
from grpoctl.models.prefix.tree import PrefixTree
from grpoctl.rollout.samplers.row_sampler import RowSampler
from grpoctl.rollout.samplers.sampler import Decoding, Request
from grpoctl.rollout.samplers.tree_sampler import TreeSampler
from grpoctl.session.states import Position, write_state

THERE = torch.empty(4, device="meta")


@pytest.mark.parametrize(
    "stall",
    [
        lambda: THERE.sum().item(),
        lambda: bool(THERE.any()),
        lambda: THERE.tolist(),
        lambda: THERE.cpu(),
        lambda: torch.ones(4).copy_(THERE),
        lambda: THERE.copy_(torch.ones(4)),
        lambda: torch.ones(4).to("meta"),
        lambda: torch.tensor([1, 2], device="meta"),
        lambda: THERE[[0, 1]],
        lambda: THERE[torch.tensor([0, 1])],
    ],
)
def test_the_watch_sees_each_way_to_wait_and_names_its_line(stall):
    with watching() as waits:
        stall()
    assert waits == {f"test_discipline.py:{stall.__code__.co_firstlineno}": 1}


def test_the_watch_refuses_mixed_devices_and_lets_the_rest_pass():
    with watching() as waits:
        torch.ones(4).to("meta", non_blocking=True) * THERE * torch.tensor(2.0) + torch.ones(4).sum().item()
        for mix in (torch.add, torch.dot, lambda a, b: torch.cat([a, b]), lambda a, b: a[b.long()]):
            with pytest.raises(MixedDevices, match=r"test_discipline\.py"):
                mix(torch.ones(4), THERE)
    assert not waits


def own(waits, plain_passes):
    """Without the one look that transformers takes at the padding in each pass of the plain path."""
    theirs = Counter({line: count for line, count in waits.items() if line.startswith("masking_utils.py")})
    assert theirs.total() <= plain_passes, waits
    return waits - theirs


@pytest.mark.parametrize("decoding", [Decoding(0), Decoding(0.7, top_p=0.9, min_p=0.1)])
@pytest.mark.parametrize("kind", [TreeSampler, RowSampler])
def test_a_decoded_step_waits_once(tiny_model, kind, decoding):
    network = on_meta(tiny_model, share=kind is not RowSampler).network
    with watching() as waits, (sampler := kind(network)).serving():
        for row in range(4):  # Two contexts are equal, and the rows leave one by one.
            sampler.submit(Request(row, tokens(5 + row % 3, row % 3), 2 + row, row, decoding))
        sampler.advance()
        for _ in range(4):
            waits.clear()
            sampler.advance()
            assert own(waits, kind is RowSampler).total() == 1, waits


def test_a_compiled_step_waits_once_and_keeps_to_the_device(tiny_model):
    network = on_meta(tiny_model).network
    with watching() as waits, (sampler := pooled(network)).serving():
        for row in range(4):
            sampler.submit(Request(row, tokens(5 + row % 3, row % 3), 2 + row, row, Decoding(0.7, top_p=0.9)))
        for _ in range(5):
            waits.clear()
            sampler.advance()
            assert waits.total() == 1, waits


def test_loading_a_model_on_a_device_rules_out_cudnn_attention(tiny_model):
    torch.backends.cuda.enable_cudnn_sdp(True)
    on_meta(tiny_model)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.mem_efficient_sdp_enabled()


def warm_update(objective):
    def run(policy, size):
        pairs = [[[(tokens(14, n, side), range(9, 14))] for side in range(2)] for n in range(size)]
        chosen = Dpo(pairs, WarmStartSettings()) if objective is Dpo else Sft([pair[:1] for pair in pairs])
        Learner(policy, chosen, TrainSettings(micro_batch_tokens=1)).update(range(size), 1e-3)

    return run


def grpo_update(policy, size):
    update(make_learner(policy, micro_batch_tokens=1, importance_sampling_cap=2), groups_of([range(size)]), 1e-3, 0.1)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("run", "most"), [(grpo_update, 5), (warm_update(Sft), 2), (warm_update(Dpo), 4)])
def test_an_update_waits_a_few_times_however_many_episodes_and_micro_batches(tiny_models, run, most, share):
    policy, counts = on_meta(tiny_models(num_hidden_layers=1), share), []
    for size in (2, 3):
        with watching() as waits:
            run(policy, size)
        counts.append(own(waits, 0 if share else 2 * size))
    assert counts[0] == counts[1]
    assert counts[0].total() <= most, counts[0]


def test_swapping_in_a_starting_adapter_as_the_reference_does_not_wait(tiny_model):
    policy = on_meta(tiny_model)
    with watching() as waits, policy._as_at_start():
        pass
    assert not waits


def test_a_long_trees_attention_is_laid_out_without_waiting(tiny_model):
    network, tree = on_meta(tiny_model).network, PrefixTree()
    tree.extend([], tokens(300))
    with watching() as waits:
        FlexTree(tree, network.device)
        network.logprobs([(tokens(1100, row), range(1090, 1100)) for row in range(2)]).sum().backward()
    assert not waits


@pytest.mark.parametrize("lora", [True, False])
def test_a_checkpoint_reads_each_tensor_once_and_a_restored_learner_goes_on(tiny_model, tmp_path, lora):
    learner = make_learner(on_meta(tiny_model, lora=lora, dtype="fp32"), gradient_checkpointing=True)
    weights = len(learner.policy.trainable)
    with watching() as waits:
        update(learner, groups_of([[0, 1]]), 1e-3, 0)
        waits.clear()
        write_state(tmp_path / "state", learner.state(), Position())
        assert waits.total() == 4 * weights  # Each with its two moments and its step.
        if lora:  # transformers refuses to save a model that is on `meta`.
            learner.policy.save(tmp_path)
            assert waits.total() == 5 * weights
        learner.restore(load_file(tmp_path / "state"))
        assert update(learner, groups_of([[0, 1]]), 1e-3, 0.1)["updates"] == 1
