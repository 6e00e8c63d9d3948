import asyncio
import math
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from rollout.rig import Dictated, blanks, dictated, engine_of, play, talk

from grpoctl.core.env import Env, Step
from grpoctl.core.errors import UsageError
from grpoctl.core.messages import Message
from grpoctl.core.settings import RolloutSettings
from grpoctl.rollout import engine
from grpoctl.rollout.players import Reply, find_script

LONG = 20  # Seconds after which a test that would hang fails instead.


def say(env, messages):
    return Reply("reply")


@pytest.fixture(autouse=True)
def no_thread_is_left(monkeypatch):
    monkeypatch.setattr(engine, "POLL_SECONDS", 0.02)
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(LONG / 4)
        assert not thread.is_alive()


@pytest.fixture
def Tracked():
    """A one-turn environment that lists its objects, and the most that were open at once."""

    class Tracked(Env):
        made, most_open = [], 0

        def __init__(self):
            self.closes, self.closed = 0, threading.Event()
            self.made.append(self)
            Tracked.most_open = max(Tracked.most_open, sum(not env.closes for env in self.made))

        def reset(self, task):
            self.task = task
            return [Message("user", task.id)]

        def step(self, reply):
            return Step(reward=1, done=True)

        def close(self):
            self.closes += 1
            self.closed.set()

    return Tracked


def raising(error):
    def method(*_):
        raise error

    return method


def test_rewards_and_parts_are_summed_and_the_last_verdict_stands(Tracked):
    parts = {}

    def step(self, reply):
        parts["a"] = parts.get("a", 0) + 1  # One dict, changed from turn to turn.
        return Step([{"role": "user", "content": "more"}], np.float32(0.5), parts=parts, success=False, info={"x": 1})

    Tracked.step = step
    Tracked.stop = lambda self: Step(reward=-3, success=np.True_, info={"y": 2})
    (episode,) = play(Tracked, say, max_turns=2)
    assert (episode.outcome, episode.reward, episode.parts) == ("max_turns", -2, {"a": 1 + 2})
    assert (episode.success, episode.info, len(episode.messages)) == (True, {"x": 1, "y": 2}, 5)


@pytest.mark.parametrize("error", [OSError("down"), SystemExit("down"), asyncio.CancelledError("down")], ids=repr)
@pytest.mark.parametrize("method", ["reset", "step", "stop"])
def test_an_error_is_retried_a_bounded_number_of_times_and_never_scored(Tracked, method, error):
    Tracked.step = lambda self, reply: Step(reward=5, parts={"a": 1}, success=True)
    setattr(Tracked, method, raising(error))
    (episode,) = play(Tracked, say, retries=2, max_turns=1)
    assert (episode.outcome, episode.reward, episode.parts, episode.success) == ("error", None, {}, None)
    assert "Traceback" in episode.error and "down" in episode.error
    assert [env.closes for env in Tracked.made] == [1, 1, 1]


def test_a_retry_starts_afresh_on_the_same_random_stream(Tracked):
    Tracked.step = lambda self, reply: Step(reward=1 / (len(self.made) - 1), done=True)
    model, seeds = dictated(), []
    model.sampler.submit = lambda request: seeds.append(request.seed) or Dictated.submit(model.sampler, request)
    (episode,) = play(Tracked, model)
    assert (episode.outcome, episode.reward, len(episode.turns), episode.error) == ("finished", 1, 1, None)
    assert seeds == seeds[:1] * 2
    assert not model.sampler.streams


def test_an_environment_that_cannot_be_made_or_a_failing_script_is_an_error(Tracked):
    assert "no room" in play(raising(OSError("no room")), say)[0].error
    Tracked.expert = lambda self: None
    assert "must return a string" in play(Tracked, find_script("expert", Tracked))[0].error


@pytest.mark.parametrize("error", [OSError("busy"), SystemExit("busy")], ids=repr)
def test_a_failing_close_leaves_the_score(Tracked, caplog, error):
    Tracked.close = raising(error)
    assert play(Tracked, say)[0].reward == 1
    assert "busy" in caplog.text


def test_a_stuck_close_leaves_the_score(Tracked):
    release = threading.Event()
    Tracked.close = lambda self: release.wait(LONG)
    (episode,) = play(Tracked, say, turn_timeout=0.5)
    release.set()
    assert (episode.reward, len(Tracked.made)) == (1, 1)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (None, "must return a grpoctl.Step"),
        (("next", 1.0, True), "must return a grpoctl.Step"),
        *[(Step(reward=value), "as reward, which is not a finite") for value in (math.nan, math.inf, "1", None, [1])],
        (Step(parts={"reward": math.nan}), "as the part 'reward'"),
        (Step(parts={1: 1.0}), "as parts"),
        (Step(parts=[1.0]), "as parts"),
        (Step(info="note"), "as info"),
        (Step(info={"grid": {(0, 1): 2}}), "cannot be stored as JSON"),
        (Step(done="False"), "as done"),
        (Step(success=0.5), "as success"),
        (Step(restart=True), "without the messages"),
        (Step("text"), "a list of messages"),
        (Step(Message("user", "text")), "a list of messages"),
        (Step(["text"]), "a message needs a role"),
        (Step([Message("user", 7)]), "a message needs a role"),
        (Step([Message("user", "text", None)]), "extra keys"),
    ],
)
def test_a_malformed_step_is_an_error_that_says_what_is_wrong(Tracked, step, complaint):
    Tracked.step = lambda self, reply: step
    (episode,) = play(Tracked, say, retries=0)
    assert (episode.outcome, episode.reward) == ("error", None)
    assert complaint in episode.error


def test_a_stuck_call_is_an_error_even_if_closing_makes_it_answer(Tracked):
    def step(self, reply):
        if self.task.id == "stuck":
            self.closed.wait(LONG)
        return Step(reward=1, done=True)

    Tracked.step = step
    stuck, other = play(Tracked, dictated(), blanks(["stuck", "other"]), turn_timeout=0.5, retries=1)
    assert (stuck.outcome, stuck.reward, other.reward) == ("error", None, 1)
    assert "rollout.turn_timeout" in stuck.error
    assert [env.closes for env in Tracked.made] == [1, 1, 1]


def test_a_stuck_environment_is_closed_before_its_seat_is_taken_again(Tracked):
    close = Tracked.close
    Tracked.step = lambda self, reply: self.closed.wait(LONG)
    Tracked.close = lambda self: time.sleep(0.1) or close(self)
    play(Tracked, say, turn_timeout=0.1, retries=1, max_concurrency=1)
    assert (len(Tracked.made), Tracked.most_open) == (2, 1)


def test_an_episode_out_of_time_gets_no_further_turn_and_is_scored(Tracked):
    Tracked.step = lambda self, reply: time.sleep(0.1) or Step(reward=1)
    Tracked.stop = lambda self: Step(reward=0.5)
    (episode,) = play(Tracked, say, episode_timeout=0.05)
    assert (episode.outcome, episode.reward, len(episode.messages)) == ("timeout", 1.5, 2)


def test_waiting_for_the_sampler_does_not_count_against_the_episode_timeout(monkeypatch):
    model, now = dictated(), [0.0]
    advance = model.sampler.advance
    model.sampler.advance = lambda: now.append(now[-1] + 1000) or advance()
    monkeypatch.setattr("grpoctl.rollout.play.time", SimpleNamespace(monotonic=lambda: now[-1]))
    (episode,) = play(talk(turns=3), model, episode_timeout=10)
    assert (episode.outcome, len(episode.turns), episode.seconds) == ("finished", 3, 3000)


@pytest.mark.parametrize("player", [lambda: say, dictated], ids=["script", "model"])
def test_max_concurrency_is_reached_and_never_passed(Tracked, player):
    three = threading.Barrier(3, timeout=LONG)
    Tracked.step = lambda self, reply: Step(reward=three.wait(), done=True)
    played = play(Tracked, player(), blanks("abc", 4), max_concurrency=3, retries=0)
    assert Counter(episode.reward for episode in played) == {0: 4, 1: 4, 2: 4}
    assert Tracked.most_open == 3


def test_a_slow_environment_holds_up_no_other_episode():
    others_ended = threading.Event()

    class Slow(talk(3)):
        def reset(self, task):
            assert task.id != "slow" or others_ended.wait(LONG)
            return super().reset(task)

    ended, limits = [], RolloutSettings(max_concurrency=2, retries=0)
    for episode in filter(None, engine_of(Slow, dictated(), limits, 0).play(blanks(["slow", "a", "b", "c"]))):
        ended.append((episode.task.id, episode.outcome))
        if len(ended) == 3:
            others_ended.set()
    assert ended == [(name, "finished") for name in ("a", "b", "c", "slow")]


def test_leaving_early_closes_every_environment_whether_it_waits_for_the_sampler_or_is_stuck(Tracked):
    def reset(self, task):
        if task.id == "stuck":
            stuck.set()
            self.closed.wait(LONG)
        return [Message("user", task.id)]

    stuck, stepped, model = threading.Event(), [], dictated()
    Tracked.reset, Tracked.step, model.sampler.advance = reset, stepped.append, list
    playing = engine_of(Tracked, model, RolloutSettings(max_concurrency=3), 0).play(blanks(["stuck", *"abcd"]))
    while not (stuck.is_set() and len(model.sampler.contexts) == 2):
        next(playing)
    playing.close()
    assert [env.closes for env in Tracked.made] == [1, 1, 1]
    assert not stepped


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failing_sampler_stops_the_pass_and_closes_every_environment(Tracked, error):
    model = dictated()
    model.sampler.advance = raising(error)
    with pytest.raises(error):
        play(Tracked, model, blanks(samples=4))
    assert {env.closes for env in Tracked.made} == {1}


def test_a_usage_error_stops_the_pass_without_retries(Tracked):
    Tracked.reset = raising(UsageError("no such repository"))
    with pytest.raises(UsageError, match="no such repository"):
        play(Tracked, say)
    assert [env.closes for env in Tracked.made] == [1]
