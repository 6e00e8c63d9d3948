"""Stops OpenMP's threads from spinning while other processes need their cores.

Between operations they spin for milliseconds. That is fastest alone, and several times slower beside one busy process.
libgomp reads its spin count only as it loads, but it all but stops spinning while it has more threads than there are
CPUs (see GOMP_SPINCOUNT in its manual). So it is given idle threads for as long as the cores are contended.
The threads that work stay the same, and so do the results.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

import psutil
import torch

POLL_SECONDS = 0.2
TOLERATED_CORES = 0.25
OMP_PAUSE_SOFT = 1


@functools.cache
def yield_to_busy_processes() -> None:
    """Watch the load from now on, unless the user has said how the threads are to wait."""
    chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if (libgomp := _libgomp()) and not chosen and (threads := torch.get_num_threads()) > 1:
        cpus = os.sched_getaffinity(0)
        spare = max(len(cpus) - threads, 0) + TOLERATED_CORES
        contended = (load > spare for load in others_load(cpus))
        threading.Thread(target=throttle, args=(libgomp, len(cpus), contended), daemon=True).start()


def release_team() -> None:
    """End the calling thread's team until its next operation, as an idle one would throttle another thread's."""
    if hasattr(libgomp := _libgomp(), "omp_pause_resource_all"):
        libgomp.omp_pause_resource_all(OMP_PAUSE_SOFT)


@functools.cache
def _libgomp() -> Any:
    """None where torch has another OpenMP."""
    if sys.platform == "linux":
        with suppress(OSError):
            return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None


def throttle(libgomp: ctypes.CDLL, cpus: int, contended: Iterator[bool]) -> None:
    """Hold a team of idle threads through each spell of contention. A team lasts as long as the thread that made it."""

    def hold_team(released: threading.Event) -> None:
        libgomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, cpus + 1, 0)
        released.wait()

    for busy, spell in groupby(contended):
        released = threading.Event()
        if busy:
            threading.Thread(target=hold_team, args=(released,), daemon=True).start()
        for _ in spell:
            pass
        released.set()


def others_load(cpus: set[int]) -> Iterator[float]:
    """How many of `cpus` other processes kept busy, for each interval in turn."""
    for (then, before), (now, after) in pairwise(_others_seconds(cpus)):
        yield (after - before) / (now - then)


def _others_seconds(cpus: set[int]) -> Iterator[tuple[float, float]]:
    while True:
        used = sum(t.user + t.nice + t.system for cpu, t in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
        yield time.monotonic(), used - time.process_time()
        time.sleep(POLL_SECONDS)
