import re
import socket
from pathlib import Path

import pytest

import grpoctl
from grpoctl import RunError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:The tool .* raised")

PRICES = '''
    def price(item: str) -> int:
        """Look a price up.

        Args:
            item: Its name.
        """
        return {"tea": 3}[item]
'''
ASK = """
    def reply(messages):
        call = '<tool_call>{"name": "price", "arguments": {"item": "tea"}}</tool_call>'
        return messages[-1]["content"] if messages[-1]["role"] == "tool" else call
"""


@pytest.fixture
def shop(write):
    write("prices.py", PRICES)
    write("ask.py", ASK)
    write("tasks.jsonl", "".join(f'{{"prompt": "What do {n} of us pay each?", "answer": 3}}\n' for n in range(20)))
    return ["--data", "tasks.jsonl", "--reward", "numeric", "--tool", "prices.py:price"]


def test_the_loop_runs_until_a_reply_has_no_call(cli, rig, shop):
    assert cli.json("eval", *shop, "--policy", "ask.py:reply")["mean_reward"] == 1
    episode = rig.stored("run1")[0]
    assert [message.role for message in episode.messages] == ["user", "assistant", "tool", "assistant"]
    assert (episode.outcome, episode.parts) == ("finished", {"tool_calls": 1, "tool_failures": 0, "numeric": 1})


def test_a_policy_that_never_stops_calling_is_graded_when_its_turns_run_out(rig, shop):
    (episode,) = rig.play(*[rig.spelled(("price", {"item": "gin"}))] * 3, tool="prices.py:price", max_turns=2)
    assert (episode.outcome, episode.reward, episode.parts["tool_failures"]) == ("max_turns", 1, 2)


def test_an_exception_that_the_policy_is_shown_is_also_told_to_the_user(rig, shop):
    with pytest.warns(match="price raised KeyError at prices.py:8"):
        rig.play(rig.spelled(("price", {"item": "gin"})), tool="prices.py:price")


@pytest.mark.parametrize(
    "failure",
    [
        "raise grpoctl.RunError('down')",
        "raise TimeoutError",
        "import no_such_module",
        "signal.signal(signal.SIGALRM, print)",
        "database.execute('SELECT 1')",
        "httpx.get('http://127.0.0.1:{port}', trust_env=False)",
        "sys.exit(0)",
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_tool_that_cannot_work_gives_an_error_and_no_score(rig, write, failure, kind):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        imports = "import grpoctl, httpx, signal, sqlite3, sys\ndatabase = sqlite3.connect(':memory:')\n"
        write("t.py", f"{imports}{kind} go():\n    'Go.'\n    {failure.format(port=closed.getsockname()[1])}\n")
        with pytest.raises(RunError, match="None of 1 episodes could be scored"):
            rig.play(rig.spelled(("go", {})), tool="t.py:go", settings={"rollout.retries": 0})
    (episode,) = rig.stored("run1")
    assert (episode.reward, rig.results(episode)) == (None, []) and "Traceback" in episode.error


def test_lists_are_text_and_an_image_is_not_dropped_in_silence(rig):
    def rows():
        """Rows."""
        return [{"type": "text", "size": 1}]

    def look():
        """Look."""
        return [{"type": "image", "image": b"..."}, {"type": "text", "text": "A cat."}]

    with pytest.warns(match="look returned image content"):
        (episode,) = rig.play(rig.spelled(("rows", {}), ("look", {})), tool=[rows, look])
    assert rig.results(episode) == ["[{'type': 'text', 'size': 1}]", "[image content, not shown]\nA cat."]


@pytest.mark.parametrize(
    ("code", "more", "said"),
    [
        ("def f(x: int): pass", [], "t.py:f has no schema.*no docstring"),
        ("def f(x):\n    'Do.'", [], "t.py:f has no schema.*x is missing a type hint"),
        ("def f(x: int):\n    'Do.'", [], "no description for the argument 'x'"),
        ("def f(x: 'Nope'):\n    'Do.'", [], "'Nope' is not defined"),
        ("f = lambda: 1", [], "t.py:f is no named function"),
        ("from prices import price as f", [], "Two tools are named 'price', from prices.py:price and t.py:f"),
        ("def g(): pass", [], "Unknown function 'f'"),
        ("def f():\n    'Do.'", ["--ray", "auto"], "cannot go with --ray"),
        ("def f():\n    'Do.'", ["--reward", "t2.py:state"], "needs `environments`.*--env FILE.py:CLASS"),
    ],
)
def test_bad_tools_are_refused_before_weights_load(cli, shop, write, tiny_model, monkeypatch, code, more, said):
    monkeypatch.setattr("grpoctl.session.weights.Weights.open_sampler", None)
    write("t2.py", "def state(environments): pass")
    given = ["--tool", write("t.py", code) + ":f", "--model", tiny_model, *more]
    assert re.search(said, cli("train", *shop, *given, status=2).stderr)
    assert grpoctl.runs() == []


def test_tools_that_nothing_would_offer_are_refused(cli, rig, shop, write, tiny_model):
    assert "not for extract" in cli("collect", "--env", "extract", *shop[-2:], status=2).stderr
    write("pairs.jsonl", '{"prompt": "a", "completion": "b"}')
    assert "there are none" in cli("sft", "--data", "pairs.jsonl", *shop[-2:], "--model", tiny_model, status=2).stderr
    with pytest.raises(UsageError, match="so has the column `tools`"):
        rig.play(data=[{"prompt": "Go.", "tools": [{"name": "other"}]}], tool="prices.py:price")


def test_a_run_keeps_its_tools_for_resume_children_and_compare(cli, rig, shop, tiny_model, monkeypatch):
    sizes = ["--model", tiny_model, "--max-new-tokens", 4, "--num-generations", 2]
    assert cli.json("check", *shop, "--model", tiny_model)["prompt"].count("price(item: string (Its name.))") == 1
    cli("collect", *shop, "--policy", "ask.py:reply", "--num-generations", 1, "--name", "shown")
    cli("sft", "--from-run", "shown", *sizes[:4], "--steps", 1, "--name", "warm")
    cli("train", "--adapter", "warm", *sizes, "--steps", 1, "--groups-per-step", 1, "--name", "trained")
    here = Path.cwd()
    monkeypatch.chdir(here.parent)
    cli("eval", "trained", "--name", "same")
    for run in ("warm", "trained", "same"):
        assert {e.messages[0].extra["tools"][0]["function"]["name"] for e in rig.stored(run)} == {"price"}
    (here / "prices.py").write_text((here / "prices.py").read_text().replace("3", "4"))
    assert "the tools' code changed" in cli("resume", "trained", "--steps", 2, status=2).stderr
    cli("eval", "trained", "--name", "edited")
    assert "the tools' code is" in cli("compare", "same", "edited", status=2).stderr
    cli("eval", "trained", "--set", "env.tools=[]", "--name", "bare")
    assert "env.tools is ['price'] against []" in cli("compare", "same", "bare", status=2).stderr


def test_tools_for_a_run_that_had_none_bring_their_own_turns(cli, shop):
    cli("eval", *shop[:-2], "--policy", "ask.py:reply")
    assert cli.json("eval", "run1", *shop[-2:])["mean_reward"] == 1


def test_a_function_that_was_given_as_an_object_is_given_again(rig):
    def ping():
        """Answer."""
        if Path("down").exists():
            raise ConnectionError
        return "pong"

    Path("down").touch()
    policy = rig.script(rig.spelled(("ping", {})))
    with pytest.raises(RunError):
        grpoctl.collect(data=[{"prompt": "Go."}], reward="one.py:one", policy=policy, tool=ping, num_generations=1)
    Path("down").unlink()
    with pytest.raises(UsageError, match=r"tool=\.\.\."):
        grpoctl.resume("run1", policy=policy)
    assert grpoctl.resume("run1", policy=policy, tool=[ping])["mean_reward"] == 1
    assert rig.results(rig.stored("run1")[0]) == ["pong"]
