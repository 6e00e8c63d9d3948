import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rollout.rig import (
    accumulate,
    assert_same,
    batch_of,
    blanks,
    episode,
    flat,
    groups_of,
    load,
    local,
    loss_and_gradient,
    make_learner,
    play,
    rows_of,
    stock,
    stock_logprobs,
    take_gradient,
    talk,
    update,
)

from grpoctl.core.settings import GrpoSettings
from grpoctl.learning import losses
from grpoctl.learning.advantages import advantages
from grpoctl.learning.batches import Cost, Example, by_prompt, micro_batches, split_among
from grpoctl.learning.objectives.grpo import GrpoBatch, GrpoData

REWARDS = [[1, 0, 0.5, 0.2, 0], [0, 0, 3, 1, 1], [2, 1, 1, 1, -1]]


@pytest.fixture
def policy(tiny_model):
    return load(tiny_model)


def state_of(learner):
    return flat(learner.optimiser.state().values())


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("baseline", ["group_mean", "leave_one_out"])
def test_rewards_that_tie_have_advantages_of_exactly_0(baseline, scale):
    assert advantages([[0.2] * 8, [0.3, 0.1 + 0.2]], baseline, scale) == [[0.0] * 8, [0.0] * 2]


def test_unscored_episodes_are_left_out_and_lone_scores_dropped_and_counted(policy):
    learner, groups = make_learner(policy, scale_rewards="none"), groups_of([[1, None, 0, 1], [None, 5], [None, None]])
    assert [e.advantage for e in batch_of(learner, groups, 0).samples] == pytest.approx([1 / 3, -2 / 3, 1 / 3])
    assert update(learner, groups, 1e-3, 0)["groups_dropped"] == 2
    assert update(learner, groups[1:], 1e-3, 0.1)["updates"] == 0


def test_an_update_gives_each_scored_episodes_advantage_by_its_group_and_sample(policy):
    groups = groups_of([[None, 5], [1, None, 0], [2, 2]])[::-1]
    used = make_learner(policy, scale_rewards="none").update(GrpoData(groups), 1e-3).advantages
    assert used == {(1, 0): 0.5, (1, 2): -0.5, (2, 0): 0, (2, 1): 0}


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_the_gradient_is_the_same_for_any_micro_batch_size_and_either_path(tiny_model, loss_type):
    groups = groups_of(REWARDS)
    groups[1] = groups_of(REWARDS, (9, 4), (3, 2), restart=True)[1]
    results = []
    for share in (False, True):
        policy = load(tiny_model, share)
        for budget in (10_000, 1, 40):
            learner = make_learner(policy, loss_type=loss_type, micro_batch_tokens=budget)
            results.append(loss_and_gradient(learner, groups, 0.1))
    for loss, gradient in results[1:]:
        assert loss == pytest.approx(results[0][0], abs=1e-6)
        assert_same(gradient, results[0][1])


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=4), max_size=4), st.integers(1, 150), st.booleans())
def test_micro_batches_keep_the_order_and_the_budget_and_cut_only_groups_that_cannot_fit(lengths, budget, shared):
    groups = [
        [Example(task, rows_of([episode(0, (9, n), task=task, sample=s)])) for s, n in enumerate(sizes)]
        for task, sizes in enumerate(lengths)
    ]
    examples = [example for group in groups for example in group]
    batches = micro_batches(examples, budget, shared)
    assert [example for batch in batches for example in batch] == examples
    assert all(len(batch) == 1 or Cost(shared).add(batch) <= budget for batch in batches)
    for group in groups:
        assert Cost(shared).add(group) > budget or any(set(group) <= set(batch) for batch in batches)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("path", "prompts"), [("llama", 3 + 3), ("checkpointing", 3 + 15), ("transformers", 3 + 3)])
def test_a_cut_groups_prompt_is_computed_once_and_gives_the_plain_paths_gradient(tiny_model, path, prompts, restart):
    groups, policy = groups_of(REWARDS, (50, 4), (3, 2), restart=restart), load(tiny_model)
    network = policy.network
    network.cpu_forward = None if path == "transformers" else network.cpu_forward
    learner = make_learner(policy, micro_batch_tokens=1, gradient_checkpointing=path == "checkpointing")
    before = network.tokens_computed
    gradient = loss_and_gradient(learner, groups, 0.1)[1]
    own = sum(len(ids) - 1 for ids, _ in rows_of(groups[0][:1])) - 49
    assert network.tokens_computed - before == (15 + 15) * own + 49 * prompts  # The reference, and the update.
    assert_same(gradient, loss_and_gradient(make_learner(load(tiny_model, False)), groups, 0.1)[1])


@pytest.mark.parametrize("kept", [1, 20, 49, 50])
def test_a_restart_may_keep_any_part_of_a_held_prompt(tiny_model, kept):
    def restarted(member):
        first, second = member.turns
        return replace(member, turns=(first, replace(second, prompt_ids=first.prompt_ids[:kept], restart=True)))

    groups = [[restarted(member) for member in group] for group in groups_of(REWARDS, (50, 4), (3, 2))]
    cut, plain = make_learner(load(tiny_model), micro_batch_tokens=1), make_learner(load(tiny_model, False))
    assert_same(loss_and_gradient(cut, groups, 0.1)[1], loss_and_gradient(plain, groups, 0.1)[1])


def test_a_prompt_is_not_held_where_its_rotation_depends_on_what_follows(tiny_model, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder, groups = shutil.copytree(tiny_model, tmp_path / "model"), groups_of([[0, 1]], (50, 40))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": rope}))
    cut, whole = (make_learner(load(str(folder)), micro_batch_tokens=tokens) for tokens in (1, 1000))
    assert_same(loss_and_gradient(cut, groups)[1], loss_and_gradient(whole, groups)[1])


SHORT_ROWS = st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=6), st.integers(1, 5)), min_size=1)


@given(st.lists(SHORT_ROWS, min_size=2, max_size=3))
def test_a_held_prompt_never_holds_a_node_that_predicts_a_wanted_token(episodes):
    examples = [
        Example(0, [(ids, range(min(first, len(ids) - 1), len(ids))) for ids, first in rows]) for rows in episodes
    ]
    ((prompt, parts),) = by_prompt([[example] for example in examples])
    assert parts == [[example] for example in examples]
    for example in examples:
        assert example.rows[0][0][: len(prompt)] == prompt
        assert all(ids[:p] != prompt[:p] for ids, positions in example.rows for p in positions)


def test_masked_tokens_are_not_in_the_divisor(policy):
    group = [episode(1, (9, 10)), episode(0, (9, 90), sample=1, outcome="max_tokens")]
    learner = make_learner(policy, scale_rewards="none", mask_truncated_completions=True)
    loss, gradient = loss_and_gradient(learner, [group])
    model, weights = stock(policy)
    (-0.5 * stock_logprobs(model, rows_of(group[:1])).sum() / 10).backward()
    assert loss == pytest.approx(-0.5)
    assert_same(gradient, take_gradient(weights))


@pytest.mark.parametrize("outcome", ["max_tokens", "max_turns", "timeout"])
def test_with_everything_masked_there_is_no_update(policy, outcome):
    learner = make_learner(policy, mask_truncated_completions=True, weight_decay=0.1)
    update(learner, groups_of(REWARDS), 1e-3, 0.1)
    before = state_of(learner)
    with pytest.warns(UserWarning, match="nothing to train on"):
        metrics = update(learner, groups_of(REWARDS, outcome=outcome), 1e-3, 0.1)
    assert metrics["updates"] == 0
    assert all(map(math.isfinite, metrics.values()))
    assert torch.equal(state_of(learner), before)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["dapo", "cispo"])
@pytest.mark.parametrize("log_ratio", [100, -100])
def test_a_log_ratio_of_100_gives_finite_gradients(policy, loss_type, level, log_ratio):
    learner = make_learner(policy, loss_type=loss_type, importance_sampling_level=level, importance_sampling_cap=2)
    batch = batch_of(learner, groups_of(REWARDS), 0.1)
    batch.old = {example: values - log_ratio for example, values in batch.reference.items()}
    batch.reference = {example: values + log_ratio for example, values in batch.reference.items()}
    assert math.isfinite(accumulate(learner, batch))
    assert learner.optimiser.step(1e-3) is not None


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_counted(policy, fault):
    learner, groups = make_learner(policy, weight_decay=0.1), groups_of(REWARDS)
    update(learner, groups, 1e-3, 0)
    before = state_of(learner)
    weight = next(iter(policy.trainable.values()))
    with weight.register_hook(lambda gradient: gradient * fault), pytest.warns(UserWarning, match="not finite"):
        metrics = update(learner, groups, 1e-3, 0)
    assert (metrics["updates"], metrics["skipped_updates"]) == (0, 1)
    assert torch.equal(state_of(learner), before)
    assert update(learner, groups, 1e-3, 0)["updates"] == 1


def test_skipping_tied_groups_saves_their_tokens_and_gives_the_same_weights(tiny_model, monkeypatch):
    def train():
        policy = load(tiny_model)
        learner, costs = make_learner(policy, weight_decay=0.1, mini_batches=2, adam_epsilon=1e-3), []
        start = flat(policy.trainable.values())
        for rewards in ([[0, 1], [1, 1], [2, 2], [3, 1]], [[1, 1]] * 4):
            before = policy.network.tokens_computed
            update(learner, groups_of(rewards), 1e-2, 0)
            costs.append(policy.network.tokens_computed - before)
        return flat(policy.trainable.values()) - start, costs

    change, costs = train()
    monkeypatch.setattr(GrpoBatch, "needed", lambda self, examples: list(examples))
    expected, full_costs = train()
    assert_same(change, expected)
    assert 0 < costs[0] < 0.6 * full_costs[0]
    assert costs[1] == 0 < full_costs[1]


def test_with_a_kl_term_tied_groups_still_pull_towards_the_start(policy):
    learner, groups = make_learner(policy, use_bias_correction_kl=False), groups_of([[1, 1, 1]])
    divergences = [update(learner, groups, 1e-3, 0.1)["kl"] for _ in range(3)]
    assert divergences[0] > divergences[1] > divergences[2] > 0


@pytest.mark.parametrize("architecture", ["llama", "sliding", "hybrid"])
def test_an_update_on_sampled_episodes_is_the_stock_policy_gradient_with_ratios_of_1(tiny_models, architecture):
    policy = load(tiny_models(architecture))
    group = play(talk(2), local(policy, temperature=0.8, top_p=0.9, top_k=40, min_p=0.3), blanks(samples=3))
    group = [replace(member, reward=reward) for member, reward in zip(group, [3, 0, 0], strict=True)]
    model, weights = stock(policy)
    terms = [a * stock_logprobs(model, e.contexts(), 0.8) for a, e in zip([2, -1, -1], group, strict=True)]
    (-torch.cat(terms).mean()).backward()
    expected, learner = take_gradient(weights), make_learner(policy, 0.8, scale_rewards="none", epsilon=1e-4)
    for off_policy in (False, True):  # Off-policy, the ratio is against the sampler's own log-probs.
        assert_same(loss_and_gradient(learner, [group], off_policy=off_policy)[1], expected)
    metrics = update(learner, [group], 1e-3, 0)
    assert metrics["sampler_gap"] < 1e-5
    assert (metrics["clipped"], metrics["grad_norm"]) == (0, pytest.approx(float(expected.norm()), rel=1e-4))


def test_episodes_of_another_policy_are_clipped_against_its_logprobs(policy):
    groups = groups_of(REWARDS)
    assert update(make_learner(policy), groups, 1e-9, 0)["clipped"] == 0
    assert update(make_learner(policy), groups, 1e-9, 0, off_policy=True)["clipped"] > 0.2


def test_cispo_caps_its_weight_at_5_by_default():
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    old = logprobs.detach() - torch.tensor([2.0, 9.0]).log()
    losses.policy_loss(logprobs, old, 1.0, GrpoSettings(loss_type="cispo"))[0].sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-2, -5])


def test_a_group_of_one_is_refused_with_the_reason(cli, letters):
    assert "compares the episodes of a task" in cli("train", *letters, "--num-generations", 1, status=2).output


@pytest.fixture
def tied(write, tiny_model):
    def options(success):
        write(
            "tied.py",
            f"""
            from grpoctl import Env, Message, Step

            class Tied(Env):
                def reset(self, task):
                    return [Message("user", task.id)]

                def step(self, reply):
                    return Step(reward={float(success)}, success={success}, done=True)
            """,
        )
        sizes = ["--max-new-tokens", 2, "--num-generations", 2, "--groups-per-step", 2, "--steps", 9]
        limits = ["--set", "grpo.patience=3", "--set", "eval.val_tasks=2", "--set", "eval.test_tasks=2"]
        return ["--model", tiny_model, "--env", "tied.py:Tied", *sizes, *limits]

    return options


def test_groups_that_always_tie_fail_the_run_with_the_likely_cure(cli, tied):
    output = " ".join(cli("train", *tied(False), status=1).output.split())
    assert "0 of 6 groups have signal" in output
    assert "partial credit" in output


def test_groups_that_tie_at_the_top_end_the_run_as_solved(cli, tied):
    result = cli.json("train", *tied(True))
    assert (result["ended"], result["steps"]) == ("solved", 3)


def test_the_tokens_of_an_update_grow_in_proportion_to_the_turns(policy):
    computed = []
    for turns in (10, 100):
        before = policy.network.tokens_computed
        update(make_learner(policy), groups_of([[0, 1, 2, 3]], (9, 5), *[(5, 5)] * (turns - 1)), 1e-3, beta=0.1)
        computed.append(policy.network.tokens_computed - before)
    assert 9 < computed[1] / computed[0] < 11


@pytest.mark.parametrize("room", [30, 0])
def test_running_out_of_memory_gives_smaller_micro_batches_and_the_same_update(tiny_model, room):
    """With no room even for one episode, only gradient checkpointing helps."""
    roomy, tight = (make_learner(load(tiny_model), adam_epsilon=0.01) for _ in range(2))
    network = tight.policy.network
    grow, passes = network.grow, []

    def limited(new_nodes, wanted):
        passes.append(len(new_nodes[0].tree))
        checkpointing = not room and network.model.model.layers[0].gradient_checkpointing
        # One pass fails late, when there are gradients to forget.
        if not checkpointing and torch.is_grad_enabled() and (passes[-1] > room or len(passes) == 6):
            raise torch.OutOfMemoryError
        return grow(new_nodes, wanted)

    network.grow = limited
    results = [update(learner, groups_of(REWARDS), 0.01, 0.1) for learner in (roomy, tight)]
    assert results[1]["grad_norm"] == pytest.approx(results[0]["grad_norm"], rel=1e-5)
    assert_same(state_of(tight), state_of(roomy))
    assert passes[-1] <= 30 < max(passes) if room else network.checkpointing


def test_groups_are_split_among_processes_whole_by_their_tokens():
    sizes = [10, 50, 30, 25]
    examples = [Example(g, [([g] * (size + 1), [1])]) for g, size in enumerate(sizes) for _ in range(2)]
    assert [[e.group for e in share] for share in split_among(examples, 2, True)] == [[1, 1, 0, 0], [2, 2, 3, 3]]
