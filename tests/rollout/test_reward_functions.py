import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from reward_rig import TASK, gone, group, load_rewards, rewards  # noqa: F401

from grpoctl import Context, RunError, Task, UsageError
from grpoctl.core.settings import RewardSettings
from grpoctl.rollout.grading.functions import RewardFunctions


def test_weighted_values_add_to_the_environments_share(load):
    code = """
        import numpy
        def f(completions): return [{"a": 1, "b": 0.5}.get(c) for c in completions]
        async def g(completion): return numpy.float32(2) if completion in "ab" else None
    """
    functions = load(code, "r.py:f@2", "r.py:g@-0.25")
    graded = functions.grade(group("a", "b", "c"), 0)
    assert rewards(graded) == [1.5, 0.5, None]
    assert [e.parts for e in graded] == [{"f": 1, "g": 2}, {"f": 0.5, "g": 2}, {}]
    assert [e.success for e in graded] == [True, False, None]
    assert all(e.graded and e.error is None and e.outcome == "finished" for e in graded)
    graded = functions.grade(group("a", "c", reward=10.0, success=False, parts={"env": 10.0}), 0)
    assert [(e.reward, e.success, e.parts["env"]) for e in graded] == [(11.5, False, 10), (10, False, 10)]


def test_without_functions_episodes_are_only_marked_graded(tmp_path):
    with RewardFunctions(RewardSettings(), Context("o", tmp_path)) as functions:
        (episode,) = group("a", reward=0.3)
        assert functions.grade([episode], 0) == [replace(episode, graded=True)]


def test_a_function_gets_trls_arguments(load, tmp_path):
    code = """
        def f(trainer_state, log_metric, log_extra, run_context, scale=1, **rest):
            seen = rest | vars(trainer_state) | {"owner": run_context.owner, "cache": run_context.cache.name}
            log_extra("seen", [seen, "second"])
            log_metric("m", 1); log_metric("m", 2); log_metric("m", float("nan"))
            return [scale, scale]
    """
    functions = load(code, args={"f": {"scale": 3}})
    functions.check([TASK, Task("u", {"prompt": "x", "hint": 1})])
    first, second = functions.grade(group("a", "b", step=4), 0, max_steps=9, steps_per_epoch=2)
    assert first.info["seen"] == {
        "prompts": ["Say it"] * 2,
        "completions": ["a", "b"],
        "completion_ids": [[5, 6, 0], [5, 6, 1]],
        "answer": ["007"] * 2,
        "hint": [None] * 2,
        "global_step": 3,
        "max_steps": 9,
        "epoch": 1.5,
        "owner": "owner-1",
        "cache": tmp_path.name,
    }
    assert (second.info, second.parts) == ({"seen": "second"}, {"m": 1.5, "f": 3})
    seen = functions.grade(group("a", "b", task=Task("chat")), 0)[0].info["seen"]
    assert seen["prompts"][0] == [{"role": "user", "content": "Say it"}]
    assert seen["completions"][1] == [{"role": "assistant", "content": "b"}]


def test_a_function_of_one_completion_gets_plain_values(load):
    functions = load("def f(completion, /, prompt, gold_answer): return completion == gold_answer and len(prompt)")
    task = Task("chat", {"Gold Answer": "a"})
    functions.check([task])
    assert rewards(functions.grade(group("a", "b", task=task), 0)) == [1, 0]
    with pytest.raises(UsageError, match="'completion'"):
        functions.check([Task("t", {"completion": "", "gold_answer": ""})])


def test_trls_functions_and_factories_work_on_string_prompts(load):
    args = {"get_soft_overlong_punishment": {"max_completion_len": 4, "soft_punish_cache": 2}}
    functions = load("", "think_format_reward", "get_soft_overlong_punishment", args=args)
    assert rewards(functions.grade(group("<think>a</think>b", "b"), 0)) == [0.5, -0.5]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", 'r.py", line 3'),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(7)", "status 7"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "took over 0.5 s"),
        ("float('nan')", "returned nan"),
        ("float('inf')", "returned inf"),
        ("'1.0'", "returned '1.0'"),
    ],
)
def test_a_fault_costs_only_the_episode_that_caused_it(load, fault, message):
    code = f"import os, re, sys\ndef f(completions):\n  return [{fault} if c == 'bad' else 1 for c in completions]"
    graded = load(code, timeout=0.5 if "re." in fault else 60).grade(group("a", "bad", "b", "c"), 1)
    assert rewards(graded) == [1, None, 1, 1]
    assert [e.outcome for e in graded] == ["finished", "error", "finished", "finished"]
    assert message in graded[1].error


def test_a_wrong_count_names_the_function_and_both_counts(load):
    graded = load("def f(completions): return [1.0]").grade(group(*"abcd"), 2)
    assert {e.error for e in graded} == {"The reward f returned 1 values for 4 completions."}


def test_a_passing_fault_is_retried_with_the_whole_group(load):
    code = """
        calls = []
        def f(completions):
            calls.append(1)
            assert len(calls) > 2
            return [len(completions)] * len(completions)
    """
    assert rewards(load(code).grade(group("a", "b"), 2)) == [2, 2]


def test_retries_are_bounded(load):
    functions = load("def f(completion):\n  open('calls', 'a').write('x')\n  raise OSError")
    assert functions.grade(group("a"), 2)[0].outcome == "error"
    assert Path("calls").read_text() == "xxx"


def test_a_restarted_worker_runs_the_code_that_the_run_began_with(load):
    functions = load("import os\ndef f(completion): return os._exit(1) if completion == 'bad' else 1")
    Path("r.py").write_text("def f(completion): return 2")
    assert rewards(functions.grade(group("bad", "a"), 0)) == [None, 1]


def test_printing_reading_and_ctrl_c_disturb_nothing(load, capfd):
    code = """
        import os, signal, sys
        print("loading")
        def f(completion):
            os.write(1, b"noise")
            os.kill(os.getpid(), signal.SIGINT)
            return sys.stdin.read() == "" and "torch" not in sys.modules
    """
    assert rewards(load(code).grade(group("a"), 0)) == [1]
    assert capfd.readouterr() == ("", "loading\nnoise")


def test_threads_each_get_their_own_answers(load):
    functions = load("def f(completions): return [int(c) for c in completions]")
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda n: rewards(functions.grade(group(str(n), str(-n)), 0)), range(100)))
    assert got == [[n, -n] for n in range(100)]


SPIN = """
import os, re, subprocess
def f(completion):
    child = subprocess.Popen(["sleep", "60"])
    open("pids.tmp", "w").write(f"{os.getpid()} {child.pid}")
    os.rename("pids.tmp", "pids")
    re.match("(a+)+$", "a" * 99 + "b")
"""


def spinning_pids():
    for _ in range(600):
        if Path("pids").exists():
            break
        time.sleep(0.05)
    return [int(pid) for pid in Path("pids").read_text().split()]


def test_closing_ends_a_call_in_progress_without_blaming_the_episode(load):
    with ThreadPoolExecutor(1) as pool:
        with load(SPIN) as functions:
            grading = pool.submit(functions.grade, group("a"), 2)
            pids = spinning_pids()
        with pytest.raises(RunError):
            grading.result()
    assert all(gone(pid) for pid in pids)


def test_the_worker_and_its_children_die_with_a_killed_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(SPIN)
    script = (
        "from grpoctl.rollout.grading.functions import *\n"
        "RewardFunctions(RewardSettings(functions=['r.py:f']), Context('o', '.')).grade([Episode(Task('t'))], 0)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            pids = spinning_pids()
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    assert all(gone(pid) for pid in pids)


@pytest.mark.parametrize(
    ("specs", "args", "message"),
    [
        (["think_format_rewar"], {}, "Did you mean 'think_format_reward'"),
        (["no.py:f"], {}, "Cannot read"),
        (["r.py:f", "r.py:f@2"], {}, "Two rewards are named 'f'"),
        (["r.py:f"], {"f": {"scal": 1}}, "Did you mean 'scale'"),
        ([], {"f": {"scale": 1}}, "no --reward names"),
        (["r.py:blind"], {}, "never sees the reply"),
        (["get_cosine_scaled_reward"], {}, "needs --reward-arg get_cosine_scaled_reward.max_len"),
        (["repetition_penalty_reward"], {"repetition_penalty_reward": {"max_penalty": 1}}, "should not be positive"),
    ],
)
def test_bad_rewards_are_refused_when_they_load(load, specs, args, message):
    with pytest.raises(UsageError, match=message):
        load("def f(completions, scale=1, **rest): ...\ndef blind(text): ...", *(specs or ["math"]), args=args)


def test_tasks_that_a_function_cannot_grade_are_refused(load):
    functions = load("def f(completions, solution): ...")
    with pytest.raises(UsageError, match=r"f needs 'solution'.*answer, prompt"):
        functions.check([TASK])
    with pytest.raises(UsageError, match=r"my\.jsonl:3: the column 'trainer_state'"):
        functions.check([replace(TASK, data={"solution": 1, "trainer_state": 2})])
