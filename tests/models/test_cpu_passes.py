import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rollout.rig import (
    assert_same,
    flat,
    groups_of,
    load,
    make_learner,
    stock,
    stock_logprobs,
    take_gradient,
    tokens,
    update,
)
from safetensors.torch import load_file, save_file

from grpoctl.core.settings import LoraSettings, ModelSettings
from grpoctl.models.base import describe_base
from grpoctl.models.cpu import linears, llama
from grpoctl.models.cpu.packed import Packed, can_pack, pack
from grpoctl.models.network import Network
from grpoctl.models.policy import Policy

packing = pytest.mark.skipif(not can_pack(), reason="weights are packed only on x86 CPUs")
ROWS = [(tokens(20), range(1, 20))]


def fused(network):
    return linears.fused_layers(network.model)


def count_packed(network):
    return sum(bool(vars(layer.forward.stack).get("packed")) for layer in fused(network))


def watch_the_lora(policy):
    calls = []
    for name, module in policy.network.model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(("as_llama", "products"), [(True, 2 * 4 + 1), (False, 2 * 7 + 1)])
@pytest.mark.parametrize(("bits", "cpu"), [(8, "AMD EPYC"), (8, "Intel Xeon"), (24, "AMD EPYC")])
def test_fused_layers_are_taken_and_give_the_stock_logprobs_and_gradients(
    tiny_models, tmp_path, monkeypatch, bits, cpu, as_llama, products
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu}, raising=False)
    folder = shutil.copytree(tiny_models("qwen2"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():  # Biases start at 0, where dropping them would not show.
        weight += 0.1 * torch.randn_like(weight) if name.endswith("bias") or bits == 24 else 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if not as_llama:
        monkeypatch.setattr("grpoctl.models.cpu.llama.MODEL_TYPES", ())
    policy = load(str(folder))
    calls, before, (model, theirs) = watch_the_lora(policy), flat(policy.network.model.parameters()), stock(policy)
    packed, matmul = [], Packed.matmul
    monkeypatch.setattr(Packed, "matmul", lambda *arguments: packed.append(1) or matmul(*arguments))
    ours, expected = policy.network.logprobs(ROWS), stock_logprobs(model, ROWS)
    (ours.sum() + expected.sum()).backward()
    # The first layer's queries, keys and values pass no gradient on to the embeddings.
    backward = products - (1 if as_llama else 3) if cpu == "AMD EPYC" else 0
    assert len(packed) == (products + backward if bits == 8 and can_pack() else 0)
    assert_same(ours, expected)
    assert_same(take_gradient(policy.trainable), take_gradient(theirs))
    with policy.reference(), model.disable_adapter():
        assert_same(policy.network.logprobs(ROWS), stock_logprobs(model, ROWS))
    assert not calls and torch.equal(flat(policy.network.model.parameters()), before)


@packing
@given(st.integers(0, 1000), st.integers(-20, 20), st.booleans())
def test_packing_loses_no_bit_of_any_weight(seed, exponent, wide):
    weight = torch.randn(200, 100, generator=torch.Generator().manual_seed(seed)).bfloat16().float() * 2.0**exponent
    weight[3, 5] = 1.75 * 2.0 ** (exponent - 45)
    weight = weight.T.contiguous() if wide else weight
    packed = pack(weight)
    assert packed.residuals and torch.equal(packed.matmul(torch.eye(weight.shape[1])), weight.T)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("targets", [["k_proj", "up_proj"], ["q_proj", "v_proj"], ["down_proj"]])
def test_loras_on_some_of_the_concatenated_layers_give_the_plain_paths_gradient(tiny_model, targets, dropout):
    results = []
    for share in (True, False):
        settings = ModelSettings(name=tiny_model, device="cpu", dtype="fp32", share_prefixes=share)
        policy = Policy(describe_base(settings), settings, None, LoraSettings(r=4, targets=targets, dropout=dropout))
        assert bool(policy.network.cpu_forward) == share
        torch.manual_seed(0)
        for weight in policy.trainable.values():
            torch.nn.init.normal_(weight, std=0.05)
        with policy.training():
            policy.network.logprobs(ROWS).sum().backward()
        results.append(take_gradient(policy.trainable))
    assert_same(*results)


def test_layers_that_train_are_not_fused_and_neither_is_the_plain_path(tiny_model):
    assert fused(load(tiny_model, lora=False).network) == fused(load(tiny_model, share=False).network) == []


def test_the_self_check_drops_fused_layers_that_differ(tiny_model, monkeypatch):
    compute = linears.FusedLinear.compute
    monkeypatch.setattr(linears.FusedLinear, "compute", lambda *args: (1.1 * compute(*args)[0], compute(*args)[1]))
    policy = load(tiny_model)
    calls = watch_the_lora(policy)
    assert_same(policy.network.logprobs(ROWS), stock_logprobs(stock(policy)[0], ROWS))
    assert calls and not fused(policy.network)


@packing
def test_checkpointing_packs_no_layer_a_second_time(tiny_model):
    policy = load(tiny_model)
    before = count_packed(policy.network)
    update(make_learner(policy, gradient_checkpointing=True), groups_of([[0, 1]]), 0.01, 0)
    assert count_packed(policy.network) == before == 5


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("llama", {"num_key_value_heads": 4}),
        ("sliding", {"sliding_window": None}),
        ("sliding", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_the_llama_pass_is_taken_and_gives_the_stock_logprobs_and_gradients(
    tiny_models, tmp_path, architecture, changes
):
    folder = shutil.copytree(tiny_models(architecture, **changes), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():  # Norms start at 1, where dropping them would not show.
        weight += 0.3 * torch.randn_like(weight) if "norm" in name else 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    policy, calls = load(str(folder)), []
    policy.network.model.base_model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    model, theirs = stock(policy)
    ours, expected = policy.network.logprobs(ROWS), stock_logprobs(model, ROWS)
    (ours.sum() + expected.sum()).backward()
    assert_same(take_gradient(policy.trainable), take_gradient(theirs))
    with torch.no_grad():
        assert_same(policy.network.logprobs(ROWS), expected)
    assert not calls


def test_the_last_layer_goes_on_only_with_the_nodes_that_predict_a_wanted_token(tiny_model, monkeypatch):
    policy, rows, compute = load(tiny_model), {}, linears.FusedLinear.compute
    monkeypatch.setattr(
        linears.FusedLinear, "compute", lambda one, x, on: rows.update({one: len(x)}) or compute(one, x, on)
    )
    wanted = [(tokens(20), [7, 18, 19])]
    assert_same(policy.network.logprobs(wanted), stock_logprobs(stock(policy)[0], wanted))
    assert [rows[layer.gate_up] for layer in policy.network.cpu_forward.layers] == [19, 3]


def test_the_self_check_drops_a_llama_pass_that_differs(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("grpoctl.models.cpu.llama.silu", torch.relu)
    with caplog.at_level("INFO", "grpoctl"):
        network = load(tiny_model).network
    assert "forward pass did not match" in caplog.text
    assert fused(network) and network.shares_prefixes and network.cpu_forward is None


@packing
def test_a_model_that_fails_the_llama_check_still_has_every_layer_packed(tiny_model, monkeypatch):
    monkeypatch.setattr("grpoctl.models.cpu.llama.silu", torch.relu)
    assert count_packed(load(tiny_model).network) == 2 * 7 + 1


@pytest.mark.parametrize(
    ("function", "place"),
    [
        (llama._Rotary, 0),
        (llama._RMSNorm, 1),
        (llama._SwiGLU, 0),
        (linears._Linear, 1),
        (linears._Linear, 2),  # The gradient of A, which is 0 for as long as B is.
        (linears._Linear, 3),
    ],
)
def test_the_self_check_drops_a_pass_whose_gradient_is_a_tenth_off(tiny_model, monkeypatch, function, place):
    backward = function.backward

    def broken(ctx, grad):
        grads = backward(ctx, grad)
        grads = grads if isinstance(grads, tuple) else (grads,)
        return tuple(1.1 * one if at == place and one is not None else one for at, one in enumerate(grads))

    monkeypatch.setattr(function, "backward", staticmethod(broken))
    policy = load(tiny_model)
    assert policy.network.cpu_forward is None
    assert bool(fused(policy.network)) == (function is not linears._Linear)
    model, theirs = stock(policy)
    (policy.network.logprobs(ROWS).sum() + stock_logprobs(model, ROWS).sum()).backward()
    assert_same(take_gradient(policy.trainable), take_gradient(theirs))


def test_the_self_check_leaves_weights_gradients_and_random_state_alone(tiny_model):
    model = load(tiny_model, share=False).network.model
    weights, state = flat(model.parameters()), torch.get_rng_state()
    assert Network(model, torch.float32).cpu_forward
    assert torch.equal(flat(model.parameters()), weights) and torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())
