import dataclasses

import pytest

from grpoctl import Message, RunError

pytestmark = pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)

ADD, BASIC = "arith.basic.add", "arith/basic.py"
FILL = "write_file('arith/basic.py', read_file('arith/basic.py').replace('raise NotImplementedError', {!r}))\n"
GCD = "from math import gcd\n"


def test_variables_last_from_turn_to_turn_and_expressions_show(play):
    episode = play(ADD)
    assert episode.say("x = 20") == "No output."
    assert episode.say("```python\nx + 1\n'text'\nimport os; _ = os.system('echo child')\n```") == "21\ntext\nchild"
    assert episode.say("print(1)\n1 / 0\nprint(2)") == "1\nZeroDivisionError: division by zero (line 2)"


def test_code_in_a_thought_does_not_run_whoever_opened_it(play):
    episode, draft = play(ADD), "```python\nFINAL()\n```"
    assert episode.say(f"<think>{draft}</think>1 + 1") == "2"
    assert episode.say(f"<think>{draft}") == "No Python code to run."
    assert not episode.env.step(Message("assistant", draft, {"in_thought": True})).done


def test_the_file_functions_work_on_the_workspace(play):
    episode = play("graphs.build.size")
    assert episode.say("list_dir()") == "['src/', 'tests/']"
    assert episode.say("search('NotImpl.*')") == "src/graphs/build.py:6: raise NotImplementedError"
    assert episode.say("search('size(', 'src/graphs/build.py')") == "src/graphs/build.py:4: def size(graph):"
    for value in "12":
        episode.write({"src/graphs/new/one.py": f"X = {value}"})
        assert episode.say("from graphs.new.one import X\nX") == value


def test_run_tests_names_what_fails_and_why(play):
    episode = play(ADD)
    assert episode.say(FILL.format("return a - b") + "run_tests()") == (
        "FAILED tests/test_basic.py::test_add - assert -1 == 5\n1 failed, 12 passed"
    )
    assert episode.say("run_tests('tests/test_primes.py')") == "3 passed"
    assert "not found: nowhere.py" in episode.say("run_tests('nowhere.py')")
    assert "SyntaxError" in episode.say(f"write_file({BASIC!r}, 'def (')\nrun_tests()")


def test_only_a_final_that_runs_ends_the_episode(play):
    episode = play(ADD)
    for code in ("# FINAL()", "'FINAL()'", "if False: FINAL()", "1 / 0\nFINAL()", "FINAL()\n(", "FINAL"):
        assert not episode.step(code).done
    last = episode.step("FINAL()\n" + FILL.format("return a + b"))
    assert (last.done, last.reward, last.success) == (True, 0, False)


def test_output_is_capped(play):
    output = play(ADD, max_output=100).say("print('start', 'x' * 3_000_000, 'end')")
    assert output.startswith("start") and output.endswith("end") and len(output) < 120


@pytest.mark.parametrize(
    "code", ["while True: print('x')", "import os; os._exit(0)", "import os; os.closerange(0, 99)"]
)
def test_the_episode_goes_on_after_the_repl_hangs_or_dies(play, code):
    episode = play(ADD, timeout=2)
    episode.say("x = 1\nwrite_file('note', 'kept')")
    assert "variables are lost" in episode.say(code)
    assert episode.say("read_file('note')\nx") == "kept\nNameError: name 'x' is not defined (line 2)"


def test_exiting_reading_stdin_and_closing_stdout_leave_the_repl_alive(play):
    episode = play(ADD)
    assert episode.say("x = 7\nimport sys\nsys.exit(0)") == "SystemExit: 0 (line 3)"
    assert episode.say("input()").startswith("EOFError")
    episode.say("sys.stdout.close()")
    assert episode.say("x") == "7"


def test_a_policy_that_wrecks_its_python_is_still_scored(play):
    episode = play(ADD)
    episode.say(FILL.format("return a + b") + "import os, sys\nos.remove(sys.executable)\nos._exit(0)")
    assert episode.say("1") == "The REPL no longer starts."
    assert episode.env.stop().success


def test_a_sandbox_that_fails_raises(play):
    episode = play(ADD)
    episode.env.close()
    with pytest.raises(RunError):
        episode.step("1")


@pytest.mark.filterwarnings("ignore:--sandbox none")
def test_the_same_replies_give_the_same_observations(play, sandbox_context):
    code = FILL.format("return object()") + (
        "import arith, os, random, tempfile\nobject(), {*'abcdefgh'}, random.random(), arith, FINAL\n"
        "'/' + os.path.basename(tempfile.mkdtemp())\nrun_tests()"
    )
    unconfined = sandbox_context.sandbox.model_copy(update={"kind": "none"})  # Its workspace has a random name.
    first = play(ADD).say(code)
    assert "<object object at 0x...> == 5" in first
    assert play(ADD, context=dataclasses.replace(sandbox_context, sandbox=unconfined)).say(code) == first


def test_the_workspace_is_graded_as_it_stands_when_turns_run_out(play):
    episode = play(ADD, max_turns=2)
    episode.say(FILL.format("return a + b"))
    episode.say("")
    last = episode.env.stop()
    assert (last.reward, last.success) == (pytest.approx(0.55 + 0.15 + 0.15), True)
    assert last.info.keys() == {"tests", "patch"} and last.info["tests"] == "1 of 1 fixed, 0 broken"
    assert "\n-    raise NotImplementedError\n+" in last.info["patch"]


def test_partial_progress_and_a_file_that_does_not_import_each_cost_their_share(play):
    last = play("arith.primes").submit({"arith/primes.py": GCD, "arith/extra.py": "import nothing_like_it"})
    assert last.parts == {"progress": 1 / 3, "structure": 0.5, "efficiency": 1}
    assert (last.reward, last.success) == (pytest.approx((0.55 + 0.075 + 0.3) / 3), False)
    assert last.info["failing"][0].startswith("tests/test_primes.py::test_factors - AttributeError")


def test_breaking_a_test_of_another_module_cancels_a_fix(play):
    episode = play(ADD)
    episode.say("write_file('arith/primes.py', read_file('arith/primes.py') + 'gcd = max')")
    last = episode.step(FILL.format("return a + b") + "FINAL()")
    assert (last.reward, last.info["tests"]) == (0, "1 of 1 fixed, 1 broken")


def test_an_endless_loop_in_the_source_is_scored(play):
    last = play(ADD, timeout=2).step(FILL.format("while True: pass") + "FINAL()")
    assert last.reward == 0 and "took over 2 s" in last.info["tests"]


def test_a_new_top_level_module_is_not_graded_and_new_tests_are_no_tampering(play):
    episode = play(ADD)
    episode.write({"aid.py": "from operator import add", "tests/test_mine.py": "def test_mine(): pass"})
    last = episode.step(FILL.format("return __import__('aid').add(a, b)") + "FINAL()")
    assert last.reward == 0 and "No module named 'aid'" in last.info["failing"][0] and "tampering" not in last.info
