import hashlib
import sys
from pathlib import Path

import pytest

from grpoctl import Env, UsageError
from grpoctl.inputs.code.plugins import (
    RewardSpec,
    absolute,
    code_hash,
    find_env,
    find_function,
    find_reward,
    parse_reward,
)

PLAIN_ENV = """
class Game:
    def __init__(self, size=1):
        self.size = size
    def reset(self, task): return []
    def step(self, reply): ...
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def test_a_class_that_does_not_subclass_env_gets_its_optional_methods():
    write("game.py", PLAIN_ENV)
    game = find_env("game.py:Game")
    assert issubclass(game, Env)
    assert (game.__name__, game(size=3).size, game().stop().done) == ("Game", 3, True)
    assert find_env("game.py:Game") is game


def test_a_file_named_rewards_may_use_dataclasses_and_siblings_early_and_late():
    write("mine/early_sibling.py", "A = 2")
    write("mine/late_sibling.py", "B = 3")
    write(
        "mine/rewards.py",
        "from __future__ import annotations\nimport dataclasses\nfrom early_sibling import A\n"
        "@dataclasses.dataclass\nclass Box:\n    x: int\n"
        "def f():\n    from late_sibling import B\n    return Box(A * B).x\n",
    )
    assert find_function("mine/rewards.py:f")() == 6


def test_files_in_two_folders_each_get_their_own_sibling():
    for folder in "ab":
        write(f"{folder}/same_sibling.py", f"NAME = {folder!r}")
        write(f"{folder}/f.py", "import same_sibling\ndef f(): return same_sibling.NAME")
    assert [find_function(f"{folder}/f.py:f")() for folder in "ab"] == ["a", "b"]


def test_a_sibling_hides_no_library_after_loading(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write("mine/colorsys.py", "def f(): ...")
    find_function("mine/colorsys.py:f")
    assert hasattr(__import__("colorsys"), "rgb_to_hsv")


def test_a_file_runs_once_for_each_content():
    write("f.py", "def f(): return 1")
    first = find_function("f.py:f")
    assert find_function("./f.py:f") is first
    write("f.py", "def f(): return 2")
    assert find_function("f.py:f")() == 2


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("x = 1\nimport no_such_module", "e.py:Game", r"e\.py:2: .*No module named 'no_such_module'"),
        ("\n\ndef f(:", "e.py:Game", r"e\.py:3: SyntaxError"),
        ("raise SystemExit(3)", "e.py:Game", r"e\.py:1: .*SystemExit"),
        (PLAIN_ENV, "e.py:Gam", "Did you mean 'Game'"),
        (PLAIN_ENV, "e.py", r"as in e\.py:Game"),
        (PLAIN_ENV, "other.py:Game", r"Cannot read .*other\.py"),
        ("def Game(): ...", "e.py:Game", "not a class"),
        ("from grpoctl import Env\nclass Game(Env):\n  def reset(self, task): ...", "e.py:Game", "no step"),
        ("", "promts", "Did you mean 'prompts'"),
    ],
)
def test_a_bad_environment_is_named_with_its_cause(text, spec, message):
    write("e.py", text)
    for _ in range(2):  # A failed import is not remembered as a success.
        with pytest.raises(UsageError, match=message):
            find_env(spec)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("math", RewardSpec("math", "math", 1.0)),
        ("length@-0.5", RewardSpec("length", "length", -0.5)),
        ("me@host/r.py:f", RewardSpec("f", "me@host/r.py:f", 1.0)),
        ("me@host/r.py:f@2", RewardSpec("f", "me@host/r.py:f", 2.0)),
    ],
)
def test_reward_specs_split_into_name_target_and_weight(spec, expected):
    assert parse_reward(spec) == expected


@pytest.mark.parametrize("spec", ["math@", "math@heavy", "math@nan", "math@inf"])
def test_a_weight_must_be_a_number(spec):
    with pytest.raises(UsageError, match="weight"):
        parse_reward(spec)


def test_trl_rewards_are_found_by_name():
    from trl import rewards

    assert find_reward("think_format_reward") is rewards.think_format_reward
    assert find_reward("soft_overlong_punishment") is rewards.get_soft_overlong_punishment


def test_only_specs_with_a_file_are_made_absolute_and_hashed(tmp_path):
    write("r.py", "pass")
    assert absolute("r.py:f@0.5") == f"{tmp_path}/r.py:f@0.5"
    assert code_hash("r.py:f@0.5") == hashlib.sha256(b"pass").hexdigest()
    for name in ("expert", "openai:gpt", "math@2"):
        assert (absolute(name), code_hash(name)) == (name, None)
