import pytest
from chat_server import KEY, ChatServer

TWO_TURNS = '''
    from grpoctl import Env, Message, Step

    class Letters(Env):
        """Two turns, each paid for its lower-case letters."""

        defaults = {"rollout.max_new_tokens": 4, "eval.val_tasks": 2, "eval.test_tasks": 3}

        def reset(self, task):
            with open("resets", "a") as log:
                log.write(".")
            self.turn = 0
            return [Message("user", f"Task {task.seed}")]

        def step(self, reply):
            self.turn += 1
            letters = sum("a" <= c <= "z" for c in reply.content)
            return Step([Message("user", f"{letters} so far")], letters / 8, self.turn == 2, {"letters": letters})
'''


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
