import itertools
import threading
import time
from dataclasses import replace

import pytest
from rollout.rig import engine_of

from grpoctl.core.env import Env, Step
from grpoctl.core.messages import Message
from grpoctl.core.settings import RolloutSettings
from grpoctl.core.task import Task
from grpoctl.rollout import passes
from grpoctl.rollout.grading.waits import Waits
from grpoctl.rollout.passes import Grading, Group, Pass
from grpoctl.rollout.players import Reply


class Store(dict):
    def add(self, *episodes):
        self.update({(episode.task.id, episode.sample): episode for episode in episodes})

    def grade(self, episodes):
        self.add(*episodes)

    def read(self, step, split, task_id):
        return [episode for episode in self.values() if episode.task.id == task_id]


class SamePrompt(Env):
    def reset(self, task):
        self.task = task
        return [Message("user", "The same words.")]

    def step(self, reply):
        return Step(reward=int(self.task.id), done=True)


class AddTen:
    workers, waits = 1, Waits([], {}, None)

    def __init__(self):
        self.calls, self.at_work, self.most = [], [], 0

    def grade(self, episodes, retries, max_steps, steps_per_epoch):
        self.at_work.append(1)
        self.most = max(self.most, len(self.at_work))
        time.sleep(0.05)
        self.calls.append([(episode.task.id, episode.sample) for episode in episodes])
        self.at_work.pop()
        return [replace(episode, reward=episode.reward + 10, graded=True) for episode in episodes]


def run(store, env=SamePrompt, tasks=2, functions=None, script=lambda env, messages: Reply("")):
    groups = [Group(index, Task(str(index)), range(2)) for index in range(tasks)]
    ended = Pass(store, 1, "train", {None: Grading(functions, 0, 1)}).run(
        groups, engine_of(env, script, RolloutSettings(), 0)
    )
    return sorted([(episode.group, episode.sample, episode.reward) for episode in group] for group in ended)


def test_two_tasks_with_one_prompt_that_finish_interleaved_are_two_groups():
    store, tickets = Store(), {"0": iter([0, 2]), "1": iter([1, 3])}

    def wait_for_its_place(env, messages):
        place = next(tickets[env.task.id])
        for _ in range(2000):
            if len(store) < place:
                threading.Event().wait(0.01)
        return Reply("")

    assert run(store, script=wait_for_its_place) == [[(0, 0, 0), (0, 1, 0)], [(1, 0, 1), (1, 1, 1)]]
    assert [task for task, _ in store] == ["0", "1", "0", "1"]


def test_what_is_stored_is_not_played_again_and_what_is_graded_is_not_graded_again():
    store, played, functions = Store(), [], AddTen()
    expected = run(store, functions=AddTen())
    del store["1", 1]
    store["1", 0] = replace(store["1", 0], reward=1, graded=False)
    assert run(store, functions=functions, script=lambda env, _: played.append(env.task.id) or Reply("")) == expected
    assert (played, functions.calls) == (["1"], [[("1", 0), ("1", 1)]])
    assert [episode.reward for _, episode in sorted(store.items())] == [10, 10, 11, 11]


def test_a_resume_reads_stored_groups_only_as_they_are_taken():
    store = Store()
    run(store, tasks=50)
    groups = [Group(index, Task(str(index)), range(2)) for index in range(50)]
    resumed = Pass(store, 1, "train", {None: Grading(None, 0, 1)})
    waiting = [resumed._graded.qsize() for _ in resumed.run(groups, engine_of(SamePrompt, None, RolloutSettings(), 0))]
    assert waiting == [0] * 50


def test_play_that_outruns_the_reward_functions_does_not_pile_up_threads(monkeypatch):
    monkeypatch.setattr(passes, "MAX_GRADING", 2)
    functions = AddTen()
    assert len(run(Store(), tasks=8, functions=functions)) == 8
    assert functions.most <= 2


def test_a_group_whose_members_start_differently_is_pointed_out():
    numbers = itertools.count()

    class Unseeded(SamePrompt):
        def reset(self, task):
            return [*super().reset(task), Message("user", str(next(numbers)))]

    with pytest.warns(UserWarning, match="different prompts"):
        run(Store(), Unseeded)
