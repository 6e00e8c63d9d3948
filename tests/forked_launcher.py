"""The reward workers' launcher, forked from a process that has its imports already, in place of a new interpreter."""

import multiprocessing
import multiprocessing.forkserver
import os
import socket
from types import SimpleNamespace

from grpoctl.rollout.grading import server

CONTEXT = multiprocessing.get_context("forkserver")


def start_fork_server():
    # Each fork runs the parent's main script again, which imports pytest.
    CONTEXT.set_forkserver_preload([server.__name__, "pytest"])
    multiprocessing.forkserver.ensure_running()


def launch(launcher):
    """Stands in for `Launcher._launch`. The fork gets this process's folder, import path and variables."""
    launcher._socket, theirs = socket.socketpair()
    with theirs:
        process = CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ)), daemon=True)
        process.start()
    launcher._process = SimpleNamespace(poll=lambda: process.exitcode, wait=process.join)


def _serve(parent, variables):
    os.setsid()
    os.dup2(2, 1)
    os.environ.clear()
    os.environ.update(variables)
    server.main(parent.detach())
