"""Runs put straight into the registry, for what no tiny model would play."""

from contextlib import contextmanager

from grpoctl import Message, Task
from grpoctl.core.episode import Episode
from grpoctl.core.layers import build
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import record_metrics
from grpoctl.registry.runs import create_run, update_run


def episode(task, reward, reply="A reply.", prompt="A question.", **fields):
    messages = (Message("user", prompt), Message("assistant", reply))
    given = {"reward": reward, "graded": True, "messages": messages, "prompt_messages": 1, "group": task} | fields
    return Episode(task if isinstance(task, Task) else Task(f"task{task}"), **given)


@contextmanager
def live_run(name, episodes=(), kind="collect", metrics=None, settings=None, **columns):
    """`metrics` holds each name's values from step 1 on, or its values by step."""
    stored = {"settings": build(settings or {}).model_dump(), "provenance": {"hashes": {}}, "env": "extract"} | columns
    with open_home(create=True) as home, create_run(home, name, kind=kind, **stored):
        EpisodeStore(home, name).add(*episodes)
        for metric, values in (metrics or {}).items():
            for step, value in values.items() if isinstance(values, dict) else enumerate(values, 1):
                record_metrics(home, name, step, {metric: value})
        yield home


def store_run(name, *arguments, **keywords):
    with live_run(name, *arguments, **keywords) as home:
        update_run(home, name, status="done")
