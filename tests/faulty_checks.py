"""Checks for the self-test's child that go wrong in each way. Only those that sabotage import torch."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

from grpoctl.phases.upkeep.self_test.checks import Outcome


def machine():
    return Outcome("ok", "a CPU", {"device": "cpu", "dtype": "fp32"})


def sound():
    return Outcome("ok", "fine", {"pid": os.getpid()})


def raising():
    raise ValueError(f"no {Path.home()}/file for {os.environ['SOME_API_KEY']}")


def crashing():
    os.kill(os.getpid(), signal.SIGKILL)


def hanging():
    time.sleep(600)


def with_a_wrong_backward_pass(case):
    """The log-probs stay right, and so does the proof that the network makes when it loads."""
    from grpoctl.models.prefix.attention import NewNodes
    from grpoctl.phases.upkeep.self_test.update import prefix_tree

    attend = NewNodes.attend
    with patch.object(NewNodes, "attend", lambda new, q, k, v, scale: attend(new, q, k.detach(), v, scale)):
        return prefix_tree(case)
