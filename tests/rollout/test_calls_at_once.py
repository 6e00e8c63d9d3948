"""No test here is timed: calls meet at a barrier, which only calls that overlap can pass."""

import os
import random
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from reward_rig import gone, group, load_rewards, rewards  # noqa: F401

from grpoctl import RunError, UsageError
from grpoctl.core.progress import log
from grpoctl.inputs.code.plugins import parse_reward
from grpoctl.rollout.grading import waits as reward_waits
from grpoctl.rollout.grading.call import Needs

HEAD = """
import asyncio, os, re, signal, time
open("loads", "a").write("x")
def meet(count):
    open(f"here-{os.getpid()}", "w").close()
    while sum(name.startswith("here-") for name in os.listdir()) < count:
        time.sleep(0.01)
"""


def loads():
    return len(Path("loads").read_text())


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    return said


@pytest.mark.parametrize(
    "function",
    [
        "async def f(completion):\n  await everyone.wait()\n  return int(completion)",
        "class f:\n  async def __call__(self, completion):\n    await everyone.wait()\n    return int(completion)",
        "import threading; b = threading.Barrier(64)\n"
        "async def f(completion):\n  await asyncio.to_thread(b.wait)\n  return int(completion)",
    ],
    ids=["function", "class", "to_thread"],
)
def test_64_async_calls_run_at_once_in_one_process(load, function):
    functions = load(f"{HEAD}everyone = asyncio.Barrier(64)\n{function}", timeout=20)
    assert rewards(functions.grade(group(*map(str, range(64))), 0)) == list(range(64))
    assert loads() == 1


def test_groups_are_graded_at_once_and_while_play_goes_on(cli, write):
    """The last task is not played until a grade has begun, and no grade ends until all three have."""
    write("tasks.txt", "a\nb\nc\n")
    code = """
        everyone = asyncio.Barrier(3)
        async def f(completions):
            open("grading", "w").close()
            await everyone.wait()
            return [1] * len(completions)
        def say(messages):
            while messages[0]["content"] == "c" and not os.path.exists("grading"):
                time.sleep(0.01)
            return ""
    """
    write("r.py", HEAD + textwrap.dedent(code))
    options = ["--data", "tasks.txt", "--policy", "r.py:say", "--reward", "r.py:f", "--set", "reward.timeout=20"]
    result = cli.json("collect", *options, "--num-generations", 2)
    assert (result["episodes"], result["errors"], result["mean_reward"]) == (6, 0, 1)


def test_workers_bounds_async_calls_too(load):
    code = """
        now = []
        async def f(completion):
            now.append(1)
            await asyncio.sleep(0.02)
            return (len(now), now.pop())[0]
    """
    assert max(rewards(load(HEAD + textwrap.dedent(code), workers=2).grade(group(*"abcdefgh"), 0))) <= 2


def test_plain_calls_run_at_once_each_on_a_main_thread(load):
    code = "def f(completion):\n  signal.signal(signal.SIGALRM, print)\n  meet(4)\n  return int(completion)"
    assert rewards(load(HEAD + code, workers=4, timeout=20).grade(group(*"01234567"), 0)) == list(range(8))
    assert loads() == 4


def test_unasked_all_functions_share_one_process_and_plain_ones_may_run_a_loop(load):
    code = """
async def g(completion):
    signal.signal(signal.SIGALRM, print)
    await asyncio.sleep(0.01)
    return os.getpid()
def f(completion):
    return asyncio.run(asyncio.sleep(0, os.getpid()))
"""
    functions = load(HEAD + code, "r.py:g", "r.py:f")
    with ThreadPoolExecutor(4) as pool:
        graded = [e for members in pool.map(lambda _: functions.grade(group(*"abc"), 0), range(4)) for e in members]
    assert len({episode.parts[name] for episode in graded for name in "fg"}) == loads() == 1


def test_a_plain_call_that_hangs_costs_no_other_workers_call(load):
    code = """
def f(completion):
    open("calls", "a").write(completion)
    time.sleep(99 * (completion == "x"))
    return 1
"""
    graded = load(HEAD + code, workers=3, timeout=1.5).grade(group(*"axbcd"), 0)
    assert rewards(graded) == [1, None, 1, 1, 1]
    assert sorted(Path("calls").read_text()) == [*"abcdx"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("await asyncio.sleep(99)", "took over 1 s"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "took over 1 s"),
        ("os._exit(7)", "status 7"),
        ("os.kill(os.getpid(), 9)", "memory"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_an_async_fault_costs_only_its_own_episode_wherever_it_comes(load, fault, message):
    code = f"async def f(completion):\n  if completion == 'x': {fault}\n  await asyncio.sleep(0.05)\n  return 1"
    replies = random.Random(fault).sample("xabcd", 5)
    graded = load(HEAD + code, timeout=1).grade(group(*replies), 0)
    assert rewards(graded) == [None if reply == "x" else 1 for reply in replies]
    assert message in graded[replies.index("x")].error


def test_calls_that_hold_each_other_up_are_not_blamed(load, warnings):
    code = """
now = []
async def f(completion):
    now.append(1)
    await asyncio.sleep(0.2)
    await asyncio.sleep(99 * (len(now) > 1))
    return now.pop()
"""
    assert rewards(load(HEAD + code, timeout=1.5).grade(group(*"abc"), 0)) == [1, 1, 1]
    assert "reward.workers" in warnings[0]


def test_calls_that_a_busy_server_refuses_are_retried_alone(load):
    code = """
now = []
async def f(completion):
    now.append(1)
    await asyncio.sleep(0.05)
    assert (len(now), now.pop())[0] == 1, "429"
    return 1
"""
    assert rewards(load(HEAD + code).grade(group(*"abcdef"), 1)) == [1] * 6


@pytest.mark.parametrize(
    "error",
    ["MemoryError()", "RuntimeError('CUDA out of memory.')", "OSError(12, '')", "ValueError() from MemoryError()"],
)
def test_a_worker_that_ran_out_of_memory_is_replaced(load, error):
    code = f"kept = []\ndef f(completion):\n  kept.extend(completion)\n  if len(kept) > 2: raise {error}\n  return 1"
    graded = load(HEAD + code).grade(group("a", "b", "c", "too big", "d"), 0)
    assert rewards(graded) == [1, 1, 1, None, 1]
    assert error.partition("(")[0] in graded[3].error


@pytest.mark.parametrize("victims", [["getpid"], ["getppid", "getpid"]], ids=["worker", "launcher too"])
def test_a_process_killed_between_calls_costs_no_episode(load, victims):
    functions = load("import os\ndef f(completion): return getattr(os, completion)()")
    for pid in map(int, rewards(functions.grade(group(*victims), 0))):
        os.kill(pid, signal.SIGKILL)
        assert gone(pid)
    assert functions.grade(group("getpid"), 0)[0].reward not in (None, pid)


def test_a_second_copy_that_cannot_load_leaves_the_calls_to_the_first(load, warnings):
    code = "open('gpu', 'x')\ndef f(completion):\n  time.sleep(0.05)\n  return 1"
    assert rewards(load(HEAD + code, workers=3).grade(group(*"abcdef"), 0)) == [1] * 6
    assert "FileExistsError" in warnings[0]


def test_closing_ends_every_worker(load):
    before = set(psutil.Process().children(recursive=True))
    code = "def f(completion):\n  meet(3)\n  open('met', 'w').close()\n  time.sleep(99)"
    with ThreadPoolExecutor(1) as pool:
        with load(HEAD + code, workers=3) as functions:
            grading = pool.submit(functions.grade, group(*"abcde"), 2)
            while not (Path("met").exists() or grading.done()):
                os.sched_yield()
        with pytest.raises(RunError):
            grading.result()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_more_workers_than_open_files_allow_are_refused(load, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (256, 256))
    with pytest.raises(UsageError, match="ulimit -n 320"):
        load("def f(completion): ...", workers=64)


@pytest.mark.parametrize(
    ("other_work", "calling", "judging", "said"), [(1, 4, 0, 1), (5, 4, 0, 0), (0, 1, 9, 0), (0, 0.1, 0, 0)]
)
def test_only_a_run_that_mostly_waits_for_its_functions_says_so_and_once(
    monkeypatch, warnings, other_work, calling, judging, said
):
    time = [0]
    monkeypatch.setattr(reward_waits, "monotonic", lambda: sum(time))
    specs = list(map(parse_reward, ["quick", "slow"]))
    waits = reward_waits.Waits(specs, dict.fromkeys(["quick", "slow"], Needs(True, [], [], False)), None)
    for _ in range(10):
        time.append(other_work)
        with waits.waiting():
            with waits.calling("slow"):
                time.append(calling)
            time.append(judging)
    assert [("reward slow" in text, "reward.workers=" in text) for text in warnings] == [(True, True)] * said


def test_collect_says_that_it_waits(cli, write, monkeypatch):
    monkeypatch.setattr(reward_waits, "NOTICED_AFTER_SECONDS", 0)
    monkeypatch.setattr(reward_waits, "monotonic", lambda: len(Path("ticks").read_text()))
    write("ticks", "")
    write("r.py", "import time\ndef f(completion):\n  time.sleep(0.2)\n  return open('ticks', 'a').write('x')")
    options = ["--data", write("tasks.txt", "a"), "--policy", "noop", "--reward", "r.py:f"]
    assert "mostly waited for the reward f" in cli("collect", *options, "--num-generations", 6).stderr
