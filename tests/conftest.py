import compileall
import functools
import gc
import json
import os
import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}

import pytest
import typer.testing
from hypothesis import settings
from tiny import make_model

from grpoctl.cli import app

pytest_plugins = ["hub_fixture", "sandbox_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Typer would build every command anew for each call.
typer.testing._get_command = functools.cache(typer.testing._get_command)


def pytest_sessionstart(session):
    """Compile our source once. Under PYTHONDONTWRITEBYTECODE, each of hundreds of child processes would do it again."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("grpoctl", "envs", "rewards"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2, rx=re.compile("swe/packages"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports the libraries, which makes a million objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Hide what outlives a test from the garbage collector, whose full pass would take longer than a tiny run."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """`tiny_models("qwen3", vocab_size=1000)` is the folder of such a model."""
    root = tmp_path_factory.mktemp("models")
    return lambda *architecture, **changes: make_model(root, *architecture, **changes)


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models()


@pytest.fixture
def trl_on_a_cpu(monkeypatch):
    """TRL 1.15's one way to log-probs is a GPU kernel. This stands in for it, and the losses stay TRL's own."""
    import torch
    import trl

    def plain(hidden, weight, bias, targets, temperature, *_):
        logits = torch.nn.functional.linear(hidden, weight, bias) / temperature
        everything = logits.log_softmax(-1)
        entropy, top = -(everything.exp() * everything).sum(-1).detach(), logits.argmax(-1) == targets
        return everything.gather(1, targets[:, None])[:, 0], entropy, None, logits.detach().mean(-1), top

    if trl.__version__.startswith("1.15."):
        monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", SimpleNamespace(apply=plain))


@pytest.fixture
def real_plots():
    """Drawing is most of a tiny run's time, so only tests that ask for this get real pictures."""


@pytest.fixture
def home(tmp_path, monkeypatch, request):
    """An empty home, and a scratch folder to work in."""
    if "real_plots" not in request.fixturenames:
        monkeypatch.setattr("grpoctl.reporting.plots.reward_curve", lambda *_: b"a curve")
        monkeypatch.setattr("grpoctl.reporting.plots.training_panels", lambda *_: b"some panels")
        monkeypatch.setattr("grpoctl.reporting.sweep_plot.sweep_plot", lambda *_: b"some candidates")
        monkeypatch.setattr("grpoctl.phases.results.comparison.comparison", lambda *_, **__: b"a comparison")
    monkeypatch.setenv("GRPOCTL_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def write(home):
    def write(name, text):
        Path(name).write_text(textwrap.dedent(text))
        return name

    return write


class Cli:
    """`cli(...)` runs a command and checks its exit status. `cli.json(...)` gives its JSON."""

    def __call__(self, *arguments, status=0):
        result = typer.testing.CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)


@pytest.fixture
def cli(home):
    return Cli()


@pytest.fixture
def letters(write, tiny_model):
    """Options for a task on which a tiny model has signal and learns: to write lower-case letters."""
    write("letters.jsonl", "".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(60)))
    write("letters.py", "def score(completion):\n    return sum('a' <= c <= 'z' for c in completion) / 8\n")
    return ["--model", tiny_model, "--data", "letters.jsonl", "--reward", "letters.py:score", "--max-new-tokens", 6]
