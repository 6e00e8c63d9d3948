"""Runs each guide from top to bottom, as its reader would, but on a tiny model and with local stand-ins."""

import json
import os
import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from pages import GUIDES, ROOT, commands, fenced, prose
from sandbox_fixtures import require
from typer.testing import CliRunner

from grpoctl.cli import app
from grpoctl.core.layers import build
from grpoctl.inputs.config import read_config

MARK = re.compile(r"# Needs (a GPU|a service: .+)\.\n")
COMMAND = re.compile(r"^\s*(\$ )?(grpoctl \w+ -|python[3 ]|pip |torchrun |make \w+$)", re.MULTILINE)
SIZES = {
    "rollout.max_new_tokens": 4,
    "rollout.num_generations": 2,
    "rollout.max_tasks": 2,
    "train.steps": 1,
    "train.groups_per_step": 1,
    "eval.val_tasks": 2,
    "eval.test_tasks": 2,
}
SMALLER = {
    r"--steps ([4-9]|\d\d+)\b": "--steps 1",
    r"--groups-per-step \d+": "--groups-per-step 2",
    r"--max-new-tokens \d+": "--max-new-tokens 4",
    r"--seeds 0:\d+": "--seeds 0:2",
    r"--port \d+": "--port 0",
    r"^grpoctl ui\b": "grpoctl ui --port 0",
    r"--model \S+": "",
    r"\bMODEL\b": "big",
}
PROGRAMS = {"docs/environments/swe.md": ["bwrap"], "docs/runs.md": ["sqlite3"]}
MCP_SERVER = """
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("shop")
    server.tool(name="stock")(lambda: 3)
    server.run()
"""


@pytest.fixture
def readers_files(write, tiny_model):
    """What the guides take their reader to have. The config stands above recipes, and so makes every run tiny."""

    def rows(name, row):
        write(name, "".join(json.dumps(row(f"Name fruit {n}.")) + "\n" for n in range(40)))

    write(
        "grpoctl.toml", "".join(f"{key} = {value!r}\n" for key, value in (SIZES | {"model.name": tiny_model}).items())
    )
    rows("my.jsonl", lambda text: {"prompt": text, "question": text, "answer": "77"})
    rows("chats.jsonl", lambda text: {"prompt": text, "completion": "Fig."})
    rows("pairs.jsonl", lambda text: {"prompt": text, "chosen": "Fig.", "rejected": "Leek."})
    write("other.txt", "".join(f"Name tree {n}.\n" for n in range(40)))
    write("rubric.txt", "Is it a fruit?")
    write("server.py", MCP_SERVER)
    Path("my-project").mkdir()
    write("my-project/lone.py", "def one():\n    return 1\n")
    write("my-project/test_lone.py", "import lone\ndef test(): assert lone.one() == 1")
    Path("examples").symlink_to(ROOT / "examples")


def api_model(body):
    """Gives a verdict when it is asked as a judge, and otherwise a plain reply."""
    if '"attempts"' not in (question := body["messages"][-1]["content"]):
        return "Hello."
    scores = [{"id": attempt["id"], "explanation": "", "score": 0.5} for attempt in json.loads(question)["attempts"]]
    return json.dumps({"scores": scores})


def visit_and_leave():
    """Takes the place of a server's wait for Ctrl-C, after it has printed its URL."""
    sys.stdout.flush()
    url = re.search(r"http://\S+", sys.stdout.buffer.getvalue().decode())[0]
    listed = httpx.get(f"{url}/models" if url.endswith("/v1") else f"{url}/api/runs", trust_env=False).json()
    assert listed["data"] if url.endswith("/v1") else listed


def run_grpoctl(command):
    for pattern, smaller in SMALLER.items():
        command = re.sub(pattern, smaller, command)
    result = CliRunner().invoke(app, shlex.split(command, comments=True)[1:], "Hello.\n", catch_exceptions=False)
    assert result.exit_code == 0, f"{command}\n{result.output}"


def run_shell_block(block, model):
    """grpoctl runs in this process, to save its imports. Other lines in a row share a shell."""
    sizes = " ".join(f"--set {key}={value}" for key, value in (SIZES | {"model.name": model}).items())
    block = block.replace("make demo", f"grpoctl demo {sizes}")  # The demo reads no config.
    block = block.replace("make test", "")  # That is what runs this.
    for ours, lines in groupby(commands(block), lambda command: command.startswith("grpoctl ")):
        if ours:
            for command in lines:
                run_grpoctl(command)
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", "\n".join(lines)], check=True)


@pytest.mark.parametrize("page", [page for page in GUIDES if fenced(page)])
def test_a_guide_runs(page, readers_files, write, tiny_model, hub, server, monkeypatch):
    require(*PROGRAMS.get(page, []))
    server.answer = api_model
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    waiting = SimpleNamespace(Event=lambda: SimpleNamespace(wait=visit_and_leave))
    monkeypatch.setattr("grpoctl.cli.serving.threading", waiting)
    for language, block in fenced(page):
        if language == "sh" and not MARK.match(block):
            run_shell_block(block, tiny_model)
        elif language == "python" and (name := re.match(r"# (\w+\.py)\n", block)):
            write(name[1], block)
        elif language == "python" and not MARK.match(block):
            exec(block, {"__name__": "__main__"})  # As a notebook's cell.
        elif language == "toml":
            build(read_config(write("example.toml", block)))


@pytest.mark.parametrize("page", GUIDES)
def test_no_command_stands_where_it_would_be_neither_run_nor_marked(page):
    assert {language for language, _ in fenced(page)} <= {"sh", "python", "toml", "json", "text"}
    assert [block for language, block in fenced(page) if language == "text" and COMMAND.search(block)] == []
    assert re.findall(r"^(?: {4}| +```|~~~).*", prose(page), re.MULTILINE) == []
