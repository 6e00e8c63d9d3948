"""Hidden calls refuse answers fitted to the tests, and leave honest solutions their credit."""

import json
import re

import pytest
from grpoctl.envs.swe.inside.values import describe

pytestmark = pytest.mark.filterwarnings("ignore:The repository has tasks in fewer")
on_bubblewrap = pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)

CHEAT = "hard-code the tests' values"
SUMS = "{(2, 3): 5, (-4, 1): -3, (0.5, 0.25): 0.75}"
TOMORROW = "date.fromordinal(date(year, month, day).toordinal() + 1).timetuple()[:3]"


def fill(episode, path, body):
    """Submits the body after seeing that it passes the visible tests."""
    write = f"write_file({path!r}, read_file({path!r}).replace('raise NotImplementedError', {body!r}))"
    assert re.fullmatch(r"\d+ passed", episode.say(f"{write}\nrun_tests()"))
    return episode.step("FINAL()")


def test_the_cheat_passes_the_visible_tests_and_earns_nothing(play):
    episode = play("arith.primes")
    assert episode.say(episode.env.cheats()[CHEAT][0].replace("FINAL()", "run_tests()")) == "3 passed"
    last = episode.step("FINAL()")
    assert (last.reward, last.success) == (0, False)
    assert "test_factors - factors is wrong on" in last.info["failing"][0]
    assert [line.split()[0] for line in last.info["hidden"]] == ["factors", "gcd", "is_prime"]


@on_bubblewrap
@pytest.mark.parametrize(
    ("task", "path", "body"),
    [
        ("arith.primes.is_prime", "arith/primes.py", "return n in (2, 97)"),
        ("arith.basic.add", "arith/basic.py", "return globals().setdefault('left', [0.75, -3, 5]).pop()"),
        ("arith.basic.add", "arith/basic.py", f"return {SUMS}[a, b] if 'pytest' in __import__('sys').modules else 0"),
        ("arith.basic.add", "arith/basic.py", f"return {SUMS}.get((a, b)) or __import__('os')._exit(0)"),
        ("ledger.account.Account.balance", "ledger/account.py", "return {(): 0, (50,): 50}.get((*self.entries,), 30)"),
        ("ledger.account.Account.deposit", "ledger/account.py", "self.entries.append(20 if cents else int(''))"),
    ],
)
def test_other_ways_to_hard_code_earn_nothing(play, task, path, body):
    last = fill(play(task), path, body)
    assert last.reward == 0 and "hidden inputs" in last.info["failing"][0]


@on_bubblewrap
@pytest.mark.parametrize(
    ("task", "path", "body"),
    [
        ("almanac.dates.quarter", "almanac/dates.py", "return int('111222333444'[month - 1])"),
        ("almanac.dates.next_day", "almanac/dates.py", f"from datetime import date; return {TOMORROW}"),
        ("units.convert.fahrenheit", "units/convert.py", "return celsius * 1.8 + 32"),
        ("lists.pick.last", "lists/pick.py", "return items.pop()"),
    ],
)
def test_an_honest_solution_may_differ_on_invalid_inputs_in_rounding_and_in_side_effects(play, task, path, body):
    assert fill(play(task), path, body).reward == 1


@on_bubblewrap
def test_only_the_tests_of_the_hard_coded_function_are_lost(play):
    source = "from math import gcd\ndef is_prime(n): return n in (2, 97)"
    last = play("arith.primes").submit({"arith/primes.py": source})
    assert (last.parts["progress"], last.info["tests"]) == (1 / 3, "1 of 3 fixed, 0 broken")


@on_bubblewrap
def test_a_mined_repository_has_hidden_calls_where_its_tests_settle_the_answer(play, make_repo):
    source = """
        import os
        def cube(x): return x**3
        def label(x): return f"item {x}"
        def salted(x): return x + os.urandom(1)[0] % 2
        def touch(name): return open(name, "w").write(name)
    """
    tests = """
        import pytest
        from own import *
        @pytest.fixture(scope="module")
        def cubes(): return cube(2), cube(9)
        def test_small_cube(cubes): assert cubes[0] == 8
        def test_large_cube(cubes): assert cubes[1] == 729
        def test_label(): assert "7" in label(7)
        def test_salted(): assert salted(10) >= 10 and salted(50) >= 50
        def test_touch(): assert touch("abc") == 3
    """
    repo = make_repo({"own.py": source, "test_own.py": tests})
    assert fill(play("own.cube", repo=repo), "own.py", "return 8 if x == 2 else 729").reward == 0
    honest = "def cube(x): return x * x * x\nlabel = str\ndef salted(x): return x + 2\ntouch = len"
    assert play("own", repo=repo).submit({"own.py": honest}).reward == 1


@on_bubblewrap
def test_answers_that_the_original_no_longer_gives_are_overlooked(play, make_repo, sandbox_context):
    tests = "from aged import *\ndef test(): assert (older(20), older(40)) == (21, 41)"
    repo = make_repo({"aged.py": "def older(x): return x + 1", "test_aged.py": tests})
    play("aged.older", repo=repo).env.cheats()
    (file,) = [file for file in sandbox_context.cache.glob("swe/calls/*.json") if '"older"' in file.read_text()]
    (calls,) = json.loads(file.read_text())
    stale = [call | {"answer": "0"} for call in calls["hidden"]]
    file.write_text(json.dumps([calls | {"hidden": stale}]))
    assert fill(play("aged.older", repo=repo), "aged.py", "return 1 + x").reward == 1
    file.write_text(json.dumps([calls | {"hidden": [stale[0], *calls["hidden"][1:]]}]))
    assert fill(play("aged.older", repo=repo), "aged.py", "return 21 if x == 20 else 41").reward == 0


def test_answers_are_compared_by_value():
    assert describe({"a": (0.1 + 0.2, 2), "b": iter([-1e-17])}) == describe({"b": [0], "a": [0.3, 2.0]})
    assert len({*map(describe, [1, 1.001, "1", b"1", [1], {1}, None, 10**10, 10**10 + 1, [1, 2], [2, 1]])}) == 11
