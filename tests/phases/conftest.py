from pathlib import Path

import forked_launcher
import pytest
from chat_server import KEY, ChatServer

TWO_TURNS = (Path(__file__).parents[1] / "letters_env.py").read_text()


@pytest.fixture(scope="session")
def fork_server():
    forked_launcher.start_fork_server()


@pytest.fixture(autouse=True)
def forked_launchers(fork_server, monkeypatch):
    """A new interpreter for each run's rewards costs 0.3 s. The tests of `rollout` and `api` start real ones."""
    monkeypatch.setattr("grpoctl.rollout.grading.process.Launcher._launch", forked_launcher.launch)


@pytest.fixture
def two_turns(write, tiny_model):
    """Options for a user's multi-turn environment, which logs its resets."""
    return ["--model", tiny_model, "--env", write("my_env.py", TWO_TURNS) + ":Letters"]


@pytest.fixture
def server(monkeypatch, home):
    """An OpenAI-compatible endpoint, which is also the default one. Afterwards no file of the home may hold its key."""
    with ChatServer() as server:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()
    assert [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
