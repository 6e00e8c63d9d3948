import dataclasses
import textwrap

import pytest
from grpoctl.envs.swe import Swe
from grpoctl.envs.swe.tasks.installing import write_folder

from grpoctl import Context, Message


@pytest.fixture
def make_env():
    made = []

    def make(context, **args):
        made.append(Swe(**args))
        made[-1].context = context
        return made[-1]

    yield make
    for env in made:
        env.close()


@pytest.fixture
def listing(make_env, tmp_path):
    """An environment that opens no sandbox."""
    return lambda **args: make_env(Context("listing", tmp_path, max_turns=3), **args)


class Play:
    def __init__(self, env, name):
        tasks = [task for split in ("train", "val", "test") for task in env.tasks(split)]
        self.env = env
        self.prompt = env.reset(next(task for task in tasks if name in (task.id, task.id.rpartition("-")[0])))

    def step(self, code):
        return self.env.step(Message("assistant", textwrap.dedent(code)))

    def say(self, code):
        return self.step(code).messages[0].content

    def write(self, files):
        return self.say("\n".join(f"write_file({path!r}, {text!r})" for path, text in files.items()))

    def submit(self, files):
        return self.step("".join(f"write_file({path!r}, {text!r})\n" for path, text in files.items()) + "FINAL()")

    def read(self, path):
        return self.say(f"read_file({path!r})") + "\n"


@pytest.fixture
def play(make_env, sandbox_context):
    """`play("arith.basic.add")` starts an episode of that task."""

    def start(name, max_turns=6, context=sandbox_context, **args):
        return Play(make_env(dataclasses.replace(context, max_turns=max_turns), **args), name)

    return start


@pytest.fixture
def make_repo(tmp_path):
    def make(files, name="repo"):
        write_folder(tmp_path / name, {path: textwrap.dedent(text).encode() for path, text in files.items()})
        return tmp_path / name

    return make
