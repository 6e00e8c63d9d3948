import logging

import pytest
import torch
from rollout.rig import assert_same, groups_of, load, rows_of, stock, stock_logprobs, take_gradient
from transformers import AutoModelForCausalLM

from grpoctl.core.errors import UsageError
from grpoctl.models.network import Network

SHAPES = {
    "single-turn": {"sizes": [(20, 7)]},
    "multi-turn": {"sizes": [(20, 5), (11, 7), (3, 1)]},
    "restarts": {"sizes": [(20, 5), (11, 7), (1, 1)], "restart": True},
}


def rows_for(sizes, restart=False):
    first, second = groups_of([[0] * 3] * 2, *sizes, restart=restart)
    return rows_of([*first, *second, first[0]])  # One episode twice: it shares every node, and counts twice.


def assert_follows_stock(policy, rows):
    model, weights = stock(policy)
    expected = stock_logprobs(model, rows, 0.7)
    upstream = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected @ upstream).backward()
    with policy.training():
        ours = policy.network.logprobs(rows, 0.7)
        (ours @ upstream).backward()
    assert_same(ours, expected)
    assert_same(take_gradient(policy.trainable), take_gradient(weights))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_both_paths_give_the_stock_logprobs_and_gradients(tiny_models, architecture, share, checkpointing):
    policy = load(tiny_models(architecture), share)
    assert policy.network.shares_prefixes == share
    if checkpointing:
        policy.enable_gradient_checkpointing()
    for shape in SHAPES.values():
        assert_follows_stock(policy, rows_for(**shape))


@pytest.mark.parametrize("tied", [False, True])
def test_all_weights_train_as_in_the_stock_model(tiny_models, tied):
    assert_follows_stock(load(tiny_models(tie_word_embeddings=tied), lora=False), rows_for(**SHAPES["multi-turn"]))


def test_checkpointing_runs_each_layer_again(tiny_model):
    policy, calls = load(tiny_model), []
    policy.enable_gradient_checkpointing()
    policy.network.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    with policy.training():
        policy.network.logprobs(rows_for([(20, 7)])).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize(("share", "computed"), [(True, 50 + 8 * 5), (False, 8 * 55)])
def test_a_groups_prompt_is_computed_once(tiny_model, share, computed):
    network = load(tiny_model, share).network
    rows = [([7] * 50 + [10 + member] * 6, range(50, 56)) for member in range(8)]
    before = network.tokens_computed
    network.logprobs(rows)
    assert network.tokens_computed - before == computed


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [("mamba", {}, "only recurrent layers"), ("llama4", {"attention_chunk_size": 6}, "chunked_attention")],
)
def test_other_kinds_of_layer_take_the_plain_path_and_say_so_once(tiny_models, caplog, architecture, changes, reason):
    with caplog.at_level(logging.INFO, "grpoctl"):
        policy = load(tiny_models(architecture, **changes), lora=False)
        assert_follows_stock(policy, rows_for(**SHAPES["multi-turn"]))
    assert not policy.network.shares_prefixes
    (message,) = [message for message in caplog.messages if "plain path" in message]
    assert reason in message


def count_positions_along_the_row(model):
    rotary = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: rotary(x, torch.arange(x.shape[1])[None])


def mix_in_the_previous_token(model):
    def mix(module, inputs, output):
        return output + torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(mix)


def refuse_unknown_arguments(model):
    def refuse(module, arguments, keywords):
        if "new_nodes" in keywords:
            raise TypeError("unexpected keyword")

    model.model.register_forward_pre_hook(refuse, with_kwargs=True)


@pytest.mark.parametrize("quirk", [count_positions_along_the_row, mix_in_the_previous_token, refuse_unknown_arguments])
def test_the_self_check_catches_a_model_that_trees_would_get_wrong(tiny_model, caplog, quirk):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    quirk(model)
    rows = rows_for([(20, 7)])
    expected = stock_logprobs(model, rows)
    with caplog.at_level(logging.INFO, "grpoctl"):
        network = Network(model, torch.float32)
    assert not network.shares_prefixes
    assert caplog.text.count("tree attention") == 1
    assert_same(network.logprobs(rows), expected)


def test_a_model_that_changes_its_logits_in_its_own_way_is_refused(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits * 2))
    with pytest.raises(UsageError, match="cannot follow"):
        Network(model, torch.float32)


def test_padding_changes_nothing_where_the_pad_id_is_the_stop_id(tiny_model):
    policy = load(tiny_model, share=False)
    stop = policy.base.tokenizer.eos_token_id
    assert stop == policy.base.tokenizer.pad_token_id
    rows = [([5, stop, 0, 6, stop], [3, 4]), ([9] * 30 + [stop], [29, 30]), ([8, stop], [1])]
    assert_same(policy.network.logprobs(rows), stock_logprobs(stock(policy)[0], rows))
