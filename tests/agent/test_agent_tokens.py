"""What an agent's episode trains on, with the makers' SDKs and a real sampler."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import openai
import pytest
import torch
from agent.agent_rig import play
from gateway_clients import CLIENTS, Chat
from rollout import rig
from tool_model import MIN_P, PICK

from grpoctl.core.messages import QUOTED


class Watched:
    """A sampler that notes each request, and each stream that is not released. It can be held up."""

    def __init__(self, sampler):
        self.sampler, self.requests, self.streams = sampler, [], set()
        self.submitted, self.allowed = threading.Event(), threading.Event()
        self.allowed.set()

    def serving(self):
        return self.sampler.serving()

    def submit(self, request):
        self.requests.append(request)
        self.streams.add(request.stream)
        self.sampler.submit(request)
        self.submitted.set()

    def advance(self):
        return self.sampler.advance() if self.allowed.wait(0.01) else []

    def release(self, stream):
        self.streams.remove(stream)
        self.sampler.release(stream)


@pytest.fixture(scope="module")
def policy(tool_model):
    policy = rig.load(tool_model)
    with torch.no_grad():  # A full step away from its start, it would no longer write calls.
        for parameter in policy.trainable.values():
            parameter *= 0.3
    return policy


@pytest.fixture
def model(policy):
    model = rig.local(policy, max_new_tokens=80, min_p=MIN_P)
    return replace(model, sampler=Watched(model.sampler))


def connect(llm, text="Pick a digit.", dialect=Chat, **options):
    return dialect(llm.anthropic_base_url, llm.api_key, tools=[PICK], **options).say(text)


def turn(client, **fields):
    reply = client.ask(**fields)
    assert [call.name for call in reply.calls] == ["pick"], reply
    client.answer([(call, str(call.arguments["n"] + 1)) for call in reply.calls])
    return reply.calls[0].arguments["n"]


def trained(episodes):
    """Each run of tokens that carries loss, with the context before it."""
    for ids, positions in rig.rows_of(episodes):
        for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
            places = [place for _, place in run]
            yield tuple(ids[: places[0]]), tuple(ids[place] for place in places)


def assert_trained_as_sampled(episodes, requests, policy):
    assert [episode.error for episode in episodes] == [None] * len(episodes)
    assert Counter(trained(episodes)) == Counter((tuple(r.context), tuple(r.ids)) for r in requests)
    learner = rig.make_learner(policy)
    samples = rig.batch_of(learner, [episodes]).samples
    logprobs = learner.logprobs(samples)
    assert max(float(((logprobs[sample] - sample.sampled).exp() - 1).abs().max()) for sample in samples) < 1e-5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", CLIENTS)
def test_three_turns_with_calls_are_one_context_of_the_sampled_tokens(dialect, stream, model, policy):
    def agent(task, llm):
        client = connect(llm, dialect=dialect)
        return sum(turn(client, stream=stream) for _ in range(3))

    episodes = play(agent, model, rig.blanks(samples=2))
    assert_trained_as_sampled(episodes, model.sampler.requests, policy)
    assert [[turn.restart for turn in episode.turns] for episode in episodes] == [[True, False, False]] * 2
    assert [m.role for m in episodes[0].messages] == ["user", *["assistant", "tool"] * 2, "assistant"]
    assert len({request.stream for request in model.sampler.requests}) == 2
    assert not model.sampler.streams


def rewrites(llm, dialect, **fields):
    client = connect(llm, dialect=dialect)
    total = turn(client, **fields)
    client.history[0] = {"role": "user", "content": "Pick a 2."}
    return total + turn(client, **fields) + turn(client, **fields)


def delegates(llm, dialect, **fields):
    client = connect(llm, dialect=dialect)
    return turn(client, **fields) + turn(connect(llm, "Pick 1.", dialect), **fields) + turn(client, **fields)


def forks_at_once(llm, dialect, **fields):
    client, twin = connect(llm, dialect=dialect), connect(llm, dialect=dialect)
    total = turn(client, **fields)
    twin.history = list(client.history)
    with ThreadPoolExecutor() as pool:
        return total + sum(pool.map(lambda each: turn(each, **fields), [client, twin]))


@pytest.mark.parametrize(
    ("habit", "dialect", "stream"),
    list(zip([rewrites, delegates, forks_at_once], CLIENTS, [True, False, True], strict=True)),
)
def test_each_token_of_a_branching_agent_is_trained_once_in_its_own_context(habit, dialect, stream, model, policy):
    episodes = play(lambda task, llm: habit(llm, dialect, stream=stream), model, rig.blanks(samples=2))
    assert_trained_as_sampled(episodes, model.sampler.requests, policy)
    for episode in episodes:
        assert (len(episode.turns), len(list(episode.contexts())), len(episode.restarts)) == (3, 2, 1)
        assert sum(m.role == "assistant" and QUOTED not in m.extra for m in episode.messages) == 3
    assert not model.sampler.streams


def test_a_forced_calls_opening_carries_no_loss(model, policy):
    forced = {"type": "function", "function": {"name": "pick"}}
    episodes = play(lambda task, llm: turn(connect(llm), tool_choice=forced), model, rig.blanks(samples=2))
    assert_trained_as_sampled(episodes, model.sampler.requests, policy)
    assert model.chat.text(episodes[0].turns[0].reply_ids) == f' {{"n": {episodes[0].reward:.0f}}}}}</tool_call>'


def test_the_stored_tokens_do_not_depend_on_which_request_came_first(model):
    def asking(*texts):
        (episode,) = play(lambda task, llm: sum(turn(connect(llm, text)) for text in texts), model)
        return episode.reward, [(turn.prompt_ids, turn.reply_ids) for turn in episode.turns]

    assert asking("Pick 1.", "Pick 2.", "Pick 1.") == asking("Pick 2.", "Pick 1.", "Pick 1.")


def test_the_members_of_a_group_that_ask_two_things_at_once_open_alike(model):
    def release():
        while len(model.sampler.requests) < 12:
            time.sleep(0.01)
        model.sampler.allowed.set()

    def agent(task, llm):
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda text: turn(connect(llm, text)), ["Pick 1.", "Pick 2."]))

    model.sampler.allowed.clear()
    threading.Thread(target=release, daemon=True).start()
    assert len({episode.messages[0].content for episode in play(agent, model, rig.blanks(samples=6))}) == 1


def test_a_repeat_samples_afresh_and_a_marked_retry_does_not(model):
    def agent(task, llm):
        marked = {"x-stainless-retry-count": "1"}
        first, again, retried = (connect(llm).ask(extra_headers=headers) for headers in ({}, {}, marked))
        return first.calls[0].id != again.calls[0].id and again == retried

    (episode,) = play(agent, model)
    assert (episode.success, len(episode.turns), len(model.sampler.requests)) == (True, 2, 2)


@pytest.mark.parametrize("again", [True, False])
def test_a_reply_that_was_not_delivered_is_trained_only_if_it_is_asked_for_again(again, model):
    def agent(task, llm):
        model.sampler.allowed.clear()
        with pytest.raises(openai.APITimeoutError):
            connect(llm, timeout=0.5).ask()
        model.sampler.allowed.set()
        while not model.sampler.requests[0].finished:
            time.sleep(0.01)
        return turn(connect(llm) if again else connect(llm, "Pick 1."))

    (episode,) = play(agent, model)
    assert (episode.error, len(model.sampler.requests)) == (None, 1 if again else 2)
    assert [turn.reply_ids for turn in episode.turns] == [tuple(model.sampler.requests[-1].ids)]


def test_time_at_the_sampler_is_not_the_agents(model):
    def agent(task, llm):
        model.sampler.allowed.clear()
        threading.Timer(1.5, model.sampler.allowed.set).start()
        client = connect(llm)
        return turn(client) + turn(client)

    assert play(agent, model, turn_timeout=1, episode_timeout=1)[0].outcome == "finished"


def test_a_request_that_its_agent_leaves_behind_is_cut_short_and_freed(model):
    def agent(task, llm):
        if task:
            left.wait()
            time.sleep(0.3)
            model.sampler.allowed.set()
            return turn(connect(llm, "Pick 1."))
        model.sampler.allowed.clear()
        threading.Thread(target=pytest.raises, args=(openai.AuthenticationError, connect(llm).ask)).start()
        model.sampler.submitted.wait()
        return left.set()

    left, (first, second) = threading.Event(), rig.blanks(["a", "b"])
    play(agent, model, [first, replace(second, task=replace(second.task, data={"late": True}))])
    assert [len(request.ids) > 1 for request in model.sampler.requests] == [False, True]
    assert not model.sampler.streams


def test_a_full_context_ends_the_episode_unless_the_agent_makes_room(model):
    def agent(task, llm, recovers):
        client = connect(llm)
        turn(client)
        with pytest.raises(openai.BadRequestError, match="context") as refusal:
            client.say("x" * 9000).ask()
        if not recovers:
            raise refusal.value
        return turn(connect(llm, "Pick 1."))

    (stuck,), (recovered,) = (play(lambda t, llm, r=r: agent(t, llm, r), model) for r in (False, True))
    assert (stuck.outcome, stuck.reward, stuck.error, len(stuck.turns)) == ("max_tokens", None, None, 1)
    assert (recovered.outcome, recovered.info) == ("finished", {})


@pytest.mark.parametrize("max_new_tokens", [1, 8])
def test_an_error_says_so_where_it_follows_a_reply_that_was_cut_off(max_new_tokens):
    def agent(task, llm):
        raise ValueError(connect(llm).ask().text)

    (episode,) = play(agent, rig.dictated(max_new_tokens=max_new_tokens))
    assert (episode.outcome, "--max-new-tokens" in episode.error) == ("error", max_new_tokens == 1)
