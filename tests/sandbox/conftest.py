import dataclasses
import os
import time
import uuid

import psutil
import pytest

from grpoctl import open_sandbox


@pytest.fixture
def opened(sandbox_context):
    """`opened(memory_mb=100)` is a sandbox with those settings, closed after the test."""
    sandboxes = []

    def opened(libraries=(), workdir=None, **changes):
        context = dataclasses.replace(sandbox_context, sandbox=sandbox_context.sandbox.model_copy(update=changes))
        sandboxes.append(open_sandbox(context, workdir=workdir, libraries=libraries))
        return sandboxes[-1]

    yield opened
    for sandbox in sandboxes:
        sandbox.close()


class Marker:
    """A word to put on command lines, by which the host finds those processes in any sandbox."""

    def __init__(self):
        self.word = uuid.uuid4().hex

    def processes(self):
        everything = psutil.process_iter(["cmdline"])
        return [each for each in everything if self.word in (each.info["cmdline"] or ()) and each.pid != os.getpid()]


@pytest.fixture
def marker():
    return Marker()


@pytest.fixture
def eventually():
    def eventually(condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    return eventually
