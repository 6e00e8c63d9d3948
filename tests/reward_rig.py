"""Reward functions in real workers, and episodes for them to grade."""

import textwrap
import time
from pathlib import Path

import psutil
import pytest

from grpoctl import Context, Message, Task
from grpoctl.core.episode import Episode, Turn
from grpoctl.core.settings import RewardSettings
from grpoctl.rollout.grading.functions import RewardFunctions

TASK = Task("t", {"prompt": "Say it", "answer": "007"}, source="my.jsonl:3")


def group(*replies, task=TASK, **fields):
    return [
        Episode(
            task,
            sample=sample,
            messages=(Message("user", "Say it"), Message("assistant", reply)),
            turns=(Turn((1,), (5, 6), (0, 0)), Turn((2,), (sample,), (0,))),
            prompt_messages=1,
            **fields,
        )
        for sample, reply in enumerate(replies)
    ]


@pytest.fixture(name="load")
def load_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened = []

    def load(code, *specs, **settings):
        Path("r.py").write_text(textwrap.dedent(code))
        settings = RewardSettings(functions=list(specs or ["r.py:f"]), **settings)
        opened.append(RewardFunctions(settings, Context("owner-1", tmp_path)))
        return opened[-1]

    yield load
    for functions in opened:
        functions.__exit__()


def rewards(episodes):
    return [episode.reward for episode in episodes]


def gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False
