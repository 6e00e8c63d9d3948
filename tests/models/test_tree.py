import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rollout.rig import assert_same, load, stock, stock_logprobs, take_gradient, tokens

from grpoctl.models.prefix.tree import CUT_AT, MERGE_UP_TO, PrefixTree

EDGES = [edge + step for edge in (MERGE_UP_TO, CUT_AT) for step in (-1, 0, 1, 2)]
LENGTHS = st.integers(1, 12) | st.sampled_from(EDGES)
BRANCHES = st.lists(st.tuples(st.integers(0, 9), st.floats(0, 1), LENGTHS), min_size=1, max_size=6)


@pytest.fixture(scope="module", params=["llama", "transformers"])
def models(tiny_model, request):
    policy = load(tiny_model)
    assert policy.network.cpu_forward
    if request.param != "llama":
        policy.network.cpu_forward = None
    return policy, *stock(policy)


def grown(branches):
    """Each row copies a share of an earlier one, then goes its own way."""
    rows = [[]]
    for parent, share, length in branches:
        copied = rows[parent % len(rows)]
        rows.append([*copied[: round(share * len(copied))], *tokens(length + 1, len(rows))])
    return rows[1:]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=8))
def test_each_distinct_prefix_is_one_node(rows):
    tree = PrefixTree()
    for row in rows:
        tree.extend(path := [], row)
        assert [tree.tokens[node] for node in path] == row
        assert [tree.depths[node] for node in path] == list(range(len(row)))
        assert tree.find([*row, 3]) == path
    assert len(tree) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


@settings(max_examples=25)
@given(BRANCHES)
@example([(0, 0, 3), (1, 1, 2 * CUT_AT + 5), (2, 0.7, CUT_AT + 9), (0, 0, 2), (2, 0.99, 2), (1, 0.5, 1)])
@example([(0, 0, 2), (0, 0, 2), (0, 0, CUT_AT + 9), (0, 0, 1)])
def test_any_tree_gives_the_stock_logprobs_and_gradients(models, branches):
    policy, model, weights = models
    rows = [(ids, range(1, len(ids))) for ids in grown(branches)]
    ours, expected = policy.network.logprobs(rows), stock_logprobs(model, rows)
    upstream = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    ((ours + expected) @ upstream).backward()
    gradients = take_gradient(policy.trainable), take_gradient(weights)
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=0)
    assert_same(*gradients)
