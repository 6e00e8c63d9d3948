import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rollout.rig import assert_same, groups_of, load, rows_of, stock, stock_logprobs, tokens

from grpoctl.models.prefix.flex import BLOCK, FlexTree
from grpoctl.models.prefix.tree import PrefixTree


def as_blocks(counts, columns):
    listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
    blocks = torch.zeros_like(listed).scatter(1, columns[0, 0].long(), listed)
    return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 400), st.integers(1, 300)), min_size=1, max_size=4))
def test_the_block_lists_and_the_rule_let_a_node_see_just_its_ancestors(shapes):
    tree, paths = PrefixTree(), [[] for _ in shapes]
    for index, (path, (prompt, shared, own)) in enumerate(zip(paths, shapes, strict=True)):
        tree.extend(path, tokens(shared, prompt) + tokens(own, "own", index))
    size, mask = len(tree), FlexTree(tree, torch.device("cpu")).mask
    expected = torch.zeros(size, size, dtype=torch.bool)
    for path in map(torch.tensor, paths):
        expected[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    rule = mask.mask_mod(0, 0, torch.arange(size)[:, None], torch.arange(size))
    some, every = (
        as_blocks(mask.kv_num_blocks, mask.kv_indices),
        as_blocks(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert torch.equal((some[:size, :size] & rule) | every[:size, :size], expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_gives_the_stock_logprobs(tiny_model, monkeypatch):
    """Uncompiled and forward only, which is all that torch has for a CPU without a compiler."""
    policy, rows, calls = load(tiny_model), rows_of(groups_of([[0, 1, 2]], (100, 20), (9, 9))[0]), []
    attend = FlexTree.attend
    monkeypatch.setattr(FlexTree, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    policy.network.flex_from, policy.network.cpu_forward = 128, None  # As on a GPU.
    assert_same(policy.network.logprobs(rows), stock_logprobs(stock(policy)[0], rows))
    assert len(calls) == 2
