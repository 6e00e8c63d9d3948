"""Runs a grpoctl command, and kills it or fills its disk just before a chosen write.

Each try is forked from this process, which has imported the slow libraries already, and must never compute with them.
"""

import errno
import gc
import os
import resource
import signal
import sys
import threading
import traceback

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import sqlite_utils  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

import grpoctl.api.functions
import grpoctl.phases.training.grpo  # noqa: F401
from grpoctl.cli import app
from grpoctl.registry import files, home

KILLED = -signal.SIGKILL

gc.freeze()  # Else each fork's first collection visits, and so copies, all that was imported.


def forked(work):
    """The exit status and the output of `work` in a child. The output goes through a pipe, which cannot fill up."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if child := os.fork():
        os.close(writing)
        with open(reading, errors="replace") as pipe:  # noqa: PTH123
            output = pipe.read()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output
    status = 70
    try:
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        status = work() or 0
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def attempt(arguments, writes=None, fault=None):
    """`fault` is called before that many writes to the registry or syncs of a file. 0 is at the very start."""
    left = writes

    def counted(function):
        def write(*args):
            nonlocal left
            if (left := left - 1) == 0:
                fault()
            return function(*args)

        return write

    def work():
        if writes == 0:
            fault()
        elif writes:
            home.Home.transaction, files._sync = counted(home.Home.transaction), counted(files._sync)
        return app(list(map(str, arguments)), standalone_mode=False)

    return forked(work)


def kill(delay):
    """After a delay, the moment may be inside a write, or anywhere else."""
    if not delay:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Timer(delay, kill, [0]).start()


def fill(filler, spare):
    """Take all but `spare` bytes of the disk. Only for a small file system that was mounted for this."""
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        file.truncate(max(file.tell() - spare, 0))


def limit(size):
    """The kernel refuses any write past `size` bytes of a file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
