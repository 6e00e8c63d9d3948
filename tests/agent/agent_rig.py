"""Playing an agent on the engine, with a real gateway and no run."""

from pathlib import Path

import psutil
from rollout import rig

from grpoctl import Context
from grpoctl.core.settings import EnvSettings, RolloutSettings
from grpoctl.inputs.code.objects import object_spec, providing
from grpoctl.rollout.agents.opening import open_agent
from grpoctl.rollout.players import Reply


def play(agent, policy=None, wanted=None, graded=True, cache=Path(), **limits):
    """`agent` is a function or a command. By default, the policy repeats the last message in capitals."""
    limits, spec = {"retries": 0} | limits, object_spec("agent", "agent")
    settings = EnvSettings(agent=spec) if callable(agent) else EnvSettings(agent_command=agent)
    context = Context("test", cache)
    with providing({spec: agent}), open_agent(settings, RolloutSettings(**limits), context, graded) as opened:
        return rig.play(opened, policy or shout, wanted, **limits)


def shout(env, messages):
    return Reply(messages[-1].content.upper())


def alive(pid_file):
    """Whether the process whose id is in the file is still there after a moment."""
    try:
        process = psutil.Process(int(Path(pid_file).read_text()))
        for _ in range(100):
            if process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 0.05)[1]:
                return False
    except psutil.NoSuchProcess:
        return False
    return True
