"""One file that defines its reward and trains, as TRL's scripts do, and the same in a notebook."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from jupyter_client.manager import KernelManager
from safetensors.torch import load_file

import grpoctl
from grpoctl import UsageError

# Should a file ever start runs by being loaded, this ends the chain before it takes the machine down.
DEPTH = """
import os, sys, grpoctl
os.environ["DEPTH"] = str(int(os.environ.get("DEPTH", 0)) + 1)
open("loads", "a").write("x")
if int(os.environ["DEPTH"]) > 3:
    os._exit(9)
"""
SCORE = "def score(completion): return 0.5\n"
PLAY = "grpoctl.collect(data=['a', 'b'], policy='noop', num_generations=1, reward={})\n"
TRAINING = """
import os, time, grpoctl
rows = [{{"prompt": f"Say {{n}}."}} for n in range(30)]
def letters(completions, trainer_state, **_):
    while trainer_state.global_step == 1 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.05)
    return [sum("a" <= c <= "z" for c in text) / 8 for text in completions]
def train(name):
    grpoctl.train(
        {{"checkpoint.save_steps": 1}}, name=name, model="{model}", data=rows, reward=[letters], steps=3,
        max_new_tokens=6, groups_per_step=1, learning_rate=0.01,
    )
"""


@pytest.fixture(autouse=True)
def depth(home, monkeypatch):
    monkeypatch.setenv("DEPTH", "0")
    monkeypatch.setattr(sys, "path", list(sys.path))


def results():
    return [(run["status"], run["mean_reward"]) for run in grpoctl.runs()]


@pytest.mark.parametrize(
    ("body", "loads"),
    [
        (SCORE + PLAY.format("'my.py:score'"), 1),
        (SCORE + PLAY.format("'my:score'"), 1),
        (
            "import threading\nLOCK = threading.Lock()\n" + SCORE.replace("0.5", "LOCK and 0.5") + PLAY.format("score"),
            2,
        ),
    ],
    ids=["by file", "by module", "an object that cannot be copied"],
)
def test_a_script_without_a_guard_makes_one_run(write, body, loads):
    subprocess.run([sys.executable, write("my.py", DEPTH + body + "open('ends', 'a').write('x')")], check=True)
    assert results() == [("done", 0.5)]
    assert (len(Path("loads").read_text()), Path("ends").read_text()) == (loads, "x")


@pytest.mark.parametrize("call", [PLAY.format("'my.py:score'"), "grpoctl.check(reward='my.py:score')\n"])
def test_a_command_takes_its_functions_from_such_a_script(cli, write, call):
    write("my.py", f"{DEPTH}{SCORE}def say(messages): return 'a'\ntry:\n    {call}except Exception:\n    pass\n")
    write("my.txt", "a")
    cli("collect", "--data", "my.txt", "--policy", "my.py:say", "--reward", "my.py:score")
    assert results() == [("done", 0.5)]


@pytest.mark.parametrize(
    "body",
    [
        PLAY.format("'my.py:score'") + SCORE,
        "import other\n" + SCORE,
        "def score(completion): import other\n",
        "def score(completion): import subprocess; raise OSError(subprocess.getoutput(f'{sys.executable} other.py'))",
    ],
    ids=["too early", "by an import", "by an import in a call", "in another process"],
)
def test_no_other_way_leads_from_a_users_file_to_a_run(write, body):
    write("my.py", DEPTH + body)
    write("other.py", DEPTH + PLAY.format("'my.py:score'"))
    with pytest.raises((UsageError, grpoctl.RunError), match=r'under `if __name__ == "__main__":`'):
        grpoctl.collect({"rollout.retries": 0}, data=["a"], policy="noop", num_generations=1, reward="my.py:score")
    assert len(grpoctl.runs()) <= 1


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_in_step_two(pid):
    wait_for(Path("held").exists)
    children = psutil.Process(pid).children(recursive=True)
    os.kill(pid, 9)
    wait_for(lambda: all(map(gone, children)))
    assert children
    Path("hold").unlink()


@contextmanager
def notebook():
    """A real kernel's process id, and a function that runs a cell and gives what it displayed."""
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()

    def run(cell, wait=True):
        shown = []
        if wait:
            reply = client.execute_interactive(cell, output_hook=lambda message: shown.append(message["content"]))
            assert reply["content"]["status"] == "ok", reply["content"]
        else:
            client.execute(cell)
        return shown

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield manager.provisioner.pid, run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_killed_script_and_a_killed_notebook_resume_to_an_unbroken_runs_end(write, home, tiny_model):
    definitions = TRAINING.format(model=tiny_model)
    write("hold", "")
    with subprocess.Popen([sys.executable, write("my.py", definitions + "train('script')")]) as script:
        kill_in_step_two(script.pid)
    Path("held").rename("hold")
    with notebook() as (pid, run):
        run(definitions + "import asyncio; asyncio.get_running_loop()")
        Path("hold").rename("paused")
        shown = run("grpoctl.resume('script', reward=[letters])")
        assert any("Training" in content.get("data", {}).get("text/html", "") for content in shown)
        assert any("step 3/3" in content.get("text", "") for content in shown)
        assert not any("\x1b[2K" in content.get("text", "") for content in shown)  # A terminal's bar as well.
        assert not psutil.Process(pid).children()
        Path("paused").rename("hold")
        run("train('notebook')", wait=False)
        kill_in_step_two(pid)
    here = {"__name__": "__main__"}
    exec(definitions + "grpoctl.resume('notebook', reward=[letters]); train('unbroken')", here)
    unbroken, *resumed = (
        load_file(home / f"runs/{name}/checkpoints/step-3/adapter_model.safetensors")
        for name in ("unbroken", "script", "notebook")
    )
    assert any(weight.any() for name, weight in unbroken.items() if "lora_B" in name)
    torch.testing.assert_close(resumed, [unbroken] * 2, atol=1e-5, rtol=0)
