import ctypes
import os
import subprocess
import sys
import time
from itertools import islice

import psutil
import pytest

from grpoctl.models.cpu import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="libgomp is torch's OpenMP on Linux")


def threads():
    return {thread.id for thread in psutil.Process().threads()}


def until(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def test_libgomp_has_more_threads_than_cpus_for_just_as_long_as_the_cores_are_contended():
    before, seen = threads(), []

    def contended():
        for busy in (False, True, True, False, True, False):
            yield busy
            seen.append(until(lambda: len(threads() - before) == 6 * busy))  # noqa: B023

    spinning.throttle(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD), 5, contended())
    assert seen == [True] * 6


def test_a_busy_process_counts_as_load():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            loads = islice(spinning.others_load(os.sched_getaffinity(0)), 100)
            assert any(load > spinning.TOLERATED_CORES for load in loads)
        finally:
            busy.kill()


@pytest.mark.parametrize(("variable", "watchers"), [("OMP_WAIT_POLICY", 0), ("GOMP_SPINCOUNT", 0), ("UNRELATED", 1)])
def test_a_users_choice_of_how_threads_wait_stands(monkeypatch, variable, watchers):
    started = []
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(spinning.torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(spinning.threading.Thread, "start", lambda thread: started.append(thread))
    spinning.yield_to_busy_processes.__wrapped__()
    assert len(started) == watchers
