"""Attention on a GPU: FlexAttention's check and its fallback, and what a T4 gets."""

import pytest
import torch
from meta_device import on_meta, watching
from rollout.rig import assert_same, groups_of, load, make_learner, rows_of, take_gradient, tokens, update
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from grpoctl.models.devices import grouped_heads
from grpoctl.models.devices.watch import saved_bytes
from grpoctl.models.prefix import chunked, flex


def dense_flex(query, key, value, block_mask, **options):
    """FlexAttention's rule on SDPA, which unlike it has a backward pass on a CPU."""
    nodes = torch.arange(query.shape[2])
    return scaled_dot_product_attention(query, key, value, block_mask.mask_mod(0, 0, nodes[:, None], nodes), **options)


def wrong_backward(query, key, value, **options):
    return dense_flex(query, 2 * key - key.detach(), value, **options)


@pytest.fixture
def policy(tiny_model):
    policy = load(tiny_model)
    policy.network.cpu_forward = None  # As on a GPU.
    return policy


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("attention", "said"),
    [(dense_flex, ""), (wrong_backward, "did not match"), (flex.flex_attention, "backward on CPU")],
)
def test_flex_attention_must_prove_its_backward_pass(policy, monkeypatch, caplog, attention, said):
    monkeypatch.setattr(flex, "flex_attention", attention)
    with caplog.at_level("INFO", "grpoctl"):
        assert policy.network._flex_agrees() == (not said)
    assert said in caplog.text


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_update_goes_on_without_flex_attention_when_it_fails_later(policy, tiny_model, caplog):
    policy.network.flex_from, groups = 0, groups_of([[0, 1, 2]])
    expected = update(make_learner(load(tiny_model)), groups, 1e-3, 0.1)
    assert update(make_learner(policy), groups, 1e-3, 0.1) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert caplog.text.count("FlexAttention is not used") == 1


@pytest.mark.parametrize("size", [7, 64])
def test_chunked_attention_gives_the_blockwise_logprobs_and_gradient(policy, monkeypatch, size):
    monkeypatch.setattr(chunked, "CHUNK", size)
    rows, results = [row for group in groups_of([range(3)] * 2, (30, 9), (5, 6)) for row in rows_of(group)], []
    for _ in range(2):
        logprobs = policy.network.logprobs(rows)
        logprobs.sum().backward()
        results.append((logprobs, take_gradient(policy.trainable)))
        policy.network._whole = lambda tree: chunked.ChunkedTree(tree, torch.device("cpu"))
    for plain, ours in zip(*results, strict=True):
        assert_same(ours, plain)


class T4(TorchFunctionMode):
    """SDPA with just the memory-efficient kernel. It refuses what would take the plain kernel, or copy a mask."""

    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs)
        query, key, value, mask = (*args, kwargs.get("attn_mask"))[:4]
        assert query.shape[1] == key.shape[1] == value.shape[1]
        assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        assert mask is None or (mask.stride(-1) == 1 and mask.stride(-2) % 8 == 0)
        self.calls += 1
        return Fused.apply(query, key, value, mask)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])


def group(prompt, reply):
    return rows_of(groups_of([range(4)], (prompt, reply))[0])


@pytest.mark.parametrize(("share", "prompt"), [(True, 201), (True, 3001), (False, 201)])
def test_a_t4_takes_its_fused_kernel_on_every_path(tiny_model, share, prompt):
    network = on_meta(tiny_model, share, dtype="fp16").network
    with watching(), T4() as kernel:
        network.logprobs(group(prompt, 150))
    assert kernel.calls >= 2


def test_without_flex_attention_the_memory_kept_grows_with_the_tokens_and_not_their_square(tiny_model):
    network = on_meta(tiny_model, dtype="fp16").network
    with watching(), T4():
        short, long = (
            saved_bytes(lambda n=n: network.logprobs(group(n, n)), network.model.parameters()) for n in (500, 2000)
        )
    assert long < 4.1 * short


def test_repeating_key_heads_leaves_a_models_results_as_they_were(tiny_model, monkeypatch):
    network, rows = load(tiny_model, share=False).network, [(tokens(12), range(1, 12))]
    expected = network.logprobs(rows)
    grouped_heads.mend_sdpa()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with T4() as kernel:
        network.logprobs(rows)
    assert kernel.calls == 2
    assert_same(network.logprobs(rows), expected)
