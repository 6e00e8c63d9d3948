"""Checking a run's agent, and holding its gateway open."""

import inspect
import os
import re
import secrets
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from ...core.env import Context
from ...core.errors import UsageError
from ...core.settings import EnvSettings, RolloutSettings
from ...inputs.code.plugins import find_function
from ..gateway.server import listening
from .agent import Agent, Start
from .llm import MODEL
from .processes import MARK, kill, kill_marked, watchdog
from .running import RunningCommand, RunningFunction


@contextmanager
def open_agent(settings: EnvSettings, limits: RolloutSettings, context: Context, graded: bool) -> Iterator[Agent]:
    """Give the agent that the settings name. No process of its own outlives the block, or this process."""
    mark = secrets.token_hex(8)
    with ExitStack() as held:
        held.enter_context(watchdog(mark))
        held.enter_context(_variables(_loopback_unproxied()))
        if settings.agent_command:
            _check_command(settings.agent_command, settings.agent_folder)
            start: Start = partial(RunningCommand, settings.agent_command, settings.agent_folder, mark)
            held.callback(kill_marked, mark)
        else:
            strays: set[psutil.Process] = set()
            held.enter_context(_variables({MARK: mark}))
            held.callback(_kill_left, strays, mark)
            start = partial(RunningFunction, _function(settings.agent or ""), strays)
        agent = Agent(start, limits, context, graded)
        agent.url = held.enter_context(listening(agent.authorise, models=[MODEL]))
        yield agent


def _function(spec: str) -> Callable[..., object]:
    function = find_function(spec)
    try:
        inspect.signature(function).bind("task", "llm")
    except TypeError as error:
        raise UsageError(f"An agent is called as function(task, llm), which {spec} cannot be: {error}.") from None
    return function


def _check_command(command: str, folder: str | None) -> None:
    if folder and not Path(folder).is_dir():
        raise UsageError(f"The agent's command runs in {folder}, which is gone. Put it back, or give the command anew.")
    if program := re.match(r"\s*([\w./-]+)(?:\s|$)", command):
        found = subprocess.run(f"command -v {program[1]}", shell=True, cwd=folder, capture_output=True, check=False)
        if found.returncode:
            raise UsageError(f"--agent-command: there is no program {program[1]}. Name it as a shell would find it.")


def _kill_left(strays: set[psutil.Process], mark: str) -> None:
    """End what a function left. Our other descendants, such as a tracker's service, bear the mark too and stay."""
    kill(list(strays))
    kill_marked(mark, spared=psutil.Process().children(recursive=True))


def _loopback_unproxied() -> dict[str, str]:
    """Most clients would send even a request for loopback to $HTTP_PROXY."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if exempt == "*" else f"{exempt or ''},127.0.0.1".lstrip(","))


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
