import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import grpoctl
from grpoctl import RunError, UsageError

pytest.importorskip("mcp")

KEY = "s3cret-0f-the-server"
ONCE = {"rollout.retries": 0}


def started():
    return [int(line) for line in Path("pids").read_text().split()] if Path("pids").exists() else []


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture
def command(home):
    """The server's command. Afterwards none of its processes may be left, and no file of the home may hold the key."""
    shutil.copy(Path(__file__).with_name("mcp_server.py"), "tally.py")
    yield f"{sys.executable} tally.py"
    assert soon(lambda: not any(map(alive, started())))
    assert [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_each_episode_starts_from_the_same_state_and_is_shown_its_mistakes(rig, command):
    amounts = [2, 3, -1, 0, "many", "\ud800"]
    reply = rig.spelled(*(("add", {"amount": amount}) for amount in amounts), ("draw", {}))
    with pytest.warns(match="draw returned image/png content"):
        first, second = rig.play(reply, mcp=f"{command} --api-key {KEY} a,b", num_generations=2)
    tools = {tool["function"]["name"]: tool["function"] for tool in first.messages[0].extra["tools"]}
    assert list(tools) == ["add", "crash", "draw", "hang"] and tools["add"]["parameters"]["required"] == ["amount"]
    assert tools["draw"]["parameters"]["properties"]["pen"]["anyOf"][0]["required"] == ["width"]
    two, five, down, zero, many, broken, picture = rig.results(first)
    assert (two, five, zero) == ("2", "5", "{'error': 'Not zero.'}") and rig.results(second) == rig.results(first)
    assert "Only upwards." in down and "valid integer" in many and "not valid JSON" in broken
    assert picture == "Here it is.\n[image/png content, not shown]" and first.parts["tool_failures"] == 4


def test_a_read_only_server_is_shared_and_started_again_when_it_dies(rig, command):
    episodes = rig.play(rig.spelled(("crash", {})), mcp=f"{command} read-only", num_generations=6, max_concurrency=2)
    assert [rig.results(episode) for episode in episodes] == [["alive"]] * 6
    assert len(started()) == 3  # One listed the tools, and one died.


def test_mcp_shared_gives_all_episodes_one_server_though_its_tools_write(rig, command):
    options = {"mcp": command, "num_generations": 2, "max_concurrency": 1, "set": ["env.mcp_shared=true"]}
    episodes = rig.play(rig.spelled(("add", {"amount": 2})), **options)
    assert [rig.results(episode) for episode in episodes] == [["2"], ["4"]]


def test_a_dead_server_is_an_error_and_a_resume_needs_the_same_tools(rig, command, write):
    write("p.py", f"def p(messages):\n    return {rig.spelled(('crash', {}))!r}")
    options = {"data": [{"prompt": "Go."}], "reward": "one.py:one", "num_generations": 1, "max_turns": 1}
    with pytest.raises(RunError, match="failed in crash"):
        grpoctl.collect(ONCE, mcp=command, policy="p.py:p", **options)
    (episode,) = rig.stored("run1")
    assert episode.reward is None and "Out of beads." in episode.error
    Path("without-draw").touch()
    with pytest.raises(UsageError, match="the list of tools changed"):
        grpoctl.resume("run1")
    Path("without-draw").unlink()
    assert grpoctl.resume("run1")["mean_reward"] == 1
    before = started()
    assert grpoctl.rescore("run1")["mean_reward"] == 1 and started() == before


def test_a_server_that_hangs_is_an_error(rig, command, monkeypatch):
    from grpoctl.inputs.tools.mcp_session import Session

    ask = Session.ask

    def impatient(session, request, timeout):
        session._await(session._client, timeout)
        return ask(session, request, 1 if started()[1:] else timeout)

    monkeypatch.setattr(Session, "ask", impatient)
    with pytest.raises(RunError, match="failed in hang: no answer within 1 s"):
        rig.play(rig.spelled(("hang", {})), mcp=command, settings=ONCE)


def test_a_killed_run_leaves_no_server_even_one_that_reads_nothing(command):
    calling = "from grpoctl.inputs.tools.mcp_session import Session; import sys\n"
    calling += "Session(sys.argv[1]).ask(lambda client: client.call_tool('hang'), 100)"
    with subprocess.Popen([sys.executable, "-c", calling, command]) as run:
        hanging = soon(Path("hanging").exists)
        run.kill()
    assert hanging and len(started()) == 2


def test_a_server_at_a_url(rig, command, monkeypatch, caplog):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        server = subprocess.Popen([*command.split(), str(number)], pass_fds=[number])
    try:
        (episode,) = rig.play(rig.spelled(("add", {"amount": 2})), mcp=f"{url}?api_key={KEY}")
        assert rig.results(episode) == ["2"] and "one episode leaves for the next" in caplog.text
        with pytest.raises(RunError, match="failed in crash") as failure:
            rig.play(rig.spelled(("crash", {})), mcp=f"{url}?api_key={KEY}")
        assert KEY not in str(failure.value) + caplog.text
    finally:
        server.kill()
        server.wait()


def test_a_command_that_is_no_server_is_refused_with_what_it_said(rig):
    with pytest.raises(UsageError, match=r"lists no tools(.|\n)*no-such-program.*not found"):
        rig.play(mcp="no-such-program")
    assert grpoctl.runs() == []
