import json
from types import SimpleNamespace

import pytest

import grpoctl
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home


def spelled(*calls):
    """A reply that makes these calls, each a name and its arguments."""
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


def script(*replies):
    """A policy that gives these replies in turn, and then one without a call."""
    return lambda messages: [*replies, "Done."][sum(message["role"] == "assistant" for message in messages)]


def stored(run):
    with open_home(create=False) as home:
        episodes = EpisodeStore(home, run)
        return [episode for place in episodes.places() for episode in episodes.group(*place)]


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def play(*replies, **options):
    """Collect with a script, and give the episodes."""
    options = {"data": [{"prompt": "Go."}], "reward": "one.py:one", "num_generations": 1} | options
    return stored(grpoctl.collect(policy=script(*replies), **options)["run"])


@pytest.fixture
def rig(write):
    write("one.py", "def one(completion):\n    return 1\n")
    return SimpleNamespace(spelled=spelled, script=script, stored=stored, results=results, play=play)
