import pytest
import torch
from rollout.rig import assert_same, blanks, flat, load, local, play, stock, stock_logprobs, talk, tokens

from grpoctl.models.folding import folded

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="weights are folded only on x86 CPUs"
)
ROWS = [(tokens(20), range(1, 20))]


def watch_the_lora(policy):
    calls = []
    for name, module in policy.network.model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@torch.no_grad()
def test_folded_copies_are_used_and_the_weights_stay_as_they_are(tiny_models, architecture):
    policy = load(tiny_models(architecture))
    network, calls = policy.network, watch_the_lora(policy)
    for name, parameter in network.model.named_parameters():
        if name.endswith("bias"):  # They start at 0, where dropping them would not show.
            parameter.normal_()
    expected, weights = network.logprobs(ROWS), flat(network.model.parameters())
    calls.clear()
    with folded(network) as layers:
        assert layers == 2 * 7 + 1
        assert_same(network.logprobs(ROWS), expected)
        assert torch.equal(flat(network.model.parameters()), weights)
    assert not calls
    assert torch.equal(network.logprobs(ROWS), expected)
    assert calls


def test_each_pass_samples_on_copies_of_the_present_weights(tiny_model):
    policy = load(tiny_model)
    model, calls = local(policy), watch_the_lora(policy)
    for _ in range(2):
        (played,) = play(talk(), model, blanks())
        assert_same(torch.tensor(played.turns[0].logprobs), stock_logprobs(stock(policy)[0], played.contexts()))
        policy.assign({name: 2 * weight for name, weight in policy.trainable.items()})
    assert not calls


def test_an_error_leaves_the_model_trainable(tiny_model):
    policy = load(tiny_model)
    with pytest.raises(KeyError), folded(policy.network):
        raise KeyError
    policy.network.logprobs(ROWS).sum().backward()
    assert all(weight.grad.any() for weight in policy.trainable.values())
