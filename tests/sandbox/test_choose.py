"""Choosing a back end, and leaving nothing behind."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from grpoctl import Context, RunError, UsageError, open_sandbox
from grpoctl.core.settings import SandboxSettings
from grpoctl.sandbox import container, labels
from grpoctl.sandbox.choose import remove_leftovers

every_local_kind = pytest.mark.parametrize("sandbox_settings", ["bubblewrap", "podman", "none"], indirect=True)
on_podman = pytest.mark.parametrize("sandbox_settings", ["podman"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:--sandbox none")

HOST = """
import pathlib, signal, sys
from grpoctl import Context, open_sandbox
from grpoctl.core.settings import SandboxSettings
signal.signal(signal.SIGINT, lambda *_: None)
owner, cache, settings, code = sys.argv[1:]
context = Context(owner, pathlib.Path(cache), sandbox=SandboxSettings.model_validate_json(settings))
with open_sandbox(context) as sandbox:
    print(sandbox.run([sandbox.python, "-c", *code.split("|")], 600).status)
"""


def host(context, code, marker):
    """Another process, with a terminal's process group of its own, that runs `code` in a sandbox."""
    arguments = [context.owner, context.cache, context.sandbox.model_dump_json(), f"{code}|{marker.word}"]
    return subprocess.Popen([sys.executable, "-c", HOST, *arguments], stdout=subprocess.PIPE, start_new_session=True)


def tagged(context):
    everything = psutil.process_iter(["cmdline"])
    return [each for each in everything if (each.info["cmdline"] or [""])[-1] == labels.tag(context)]


def containers(context):
    if context.sandbox.kind != "podman":
        return []
    command = ["podman", "ps", "--all", "--quiet", "--filter", f"label={labels.tag(context)}"]
    return subprocess.check_output(command, text=True).split()


def remains(context):
    return [*tagged(context), *containers(context), *Path(tempfile.gettempdir()).glob(f"*{labels.label(context)}*")]


@every_local_kind
def test_closing_leaves_nothing(sandbox_context, marker):
    with open_sandbox(sandbox_context) as sandbox:
        assert sandbox.start([sandbox.python, "-uc", "while 1: print(input())", marker.word]).ask("up", 30) == "up"
        assert remains(sandbox_context) and marker.processes()
    assert remains(sandbox_context) == marker.processes() == []


@every_local_kind
def test_a_sandbox_ends_itself_when_its_run_is_killed(sandbox_context, marker, eventually):
    with host(sandbox_context, "import time; time.sleep(600)", marker) as run:
        eventually(marker.processes)
        run.kill()
    eventually(lambda: not remains(sandbox_context) and not marker.processes())


@every_local_kind
def test_leftovers_of_a_frozen_sandbox_are_removed_and_other_runs_keep_theirs(sandbox_context, marker, eventually):
    with open_sandbox(dataclasses.replace(sandbox_context, owner=marker.word)) as other:
        with host(sandbox_context, "import time; time.sleep(600)", marker) as run:
            eventually(marker.processes)
            for process in tagged(sandbox_context):
                process.suspend()
            run.kill()
        assert remains(sandbox_context) and marker.processes()
        remove_leftovers(sandbox_context)
        eventually(lambda: not remains(sandbox_context) and not marker.processes(), 5)
        assert other.run(["sh", "-c", "exit 7"], 30).status == 7
    assert not labels.notes(sandbox_context).exists()


@every_local_kind
def test_ctrl_c_does_not_reach_the_sandbox(sandbox_context, marker, eventually):
    with host(sandbox_context, "import time; time.sleep(0.7)", marker) as run:
        eventually(marker.processes)
        os.killpg(run.pid, signal.SIGINT)
        assert run.communicate(timeout=60)[0] == b"0\n"


def test_a_run_without_sandboxes_looks_for_no_leftovers(tmp_path, monkeypatch):
    monkeypatch.delattr(psutil, "process_iter")
    monkeypatch.delattr(subprocess, "run")
    remove_leftovers(Context("run", tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_leftovers_that_cannot_be_reached_warn_and_are_tried_again(tmp_path, monkeypatch):
    context = Context("run", tmp_path)
    labels.note(context, "podman")
    monkeypatch.setenv("PATH", str(tmp_path))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"sandboxes \(podman\) may not all be removed"):
            remove_leftovers(context)


@pytest.mark.parametrize(
    ("kind", "image", "message"),
    [
        ("auto", None, r"(?s)apt install bubblewrap.*--sandbox docker, podman or kubernetes.*--sandbox none"),
        ("auto", "some/image", r"(?s)docker is not installed, and podman is not installed.*apt install podman"),
        ("bubblewrap", "some/image", "cannot run the image some/image"),
        ("none", "some/image", "cannot run the image some/image"),
    ],
)
def test_a_missing_back_end_names_the_cure(kind, image, message, sandbox_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=message):
        open_sandbox(Context("run", sandbox_cache, sandbox=SandboxSettings(kind=kind)), image)


def test_no_sandbox_warns_and_still_hides_the_users_packages(sandbox_cache):
    with pytest.warns(UserWarning, match="your rights"):
        sandbox = open_sandbox(Context("run", sandbox_cache, sandbox=SandboxSettings(kind="none")))
    with sandbox:
        assert "No module named 'pydantic'" in sandbox.run([sandbox.python, "-c", "import pytest, pydantic"], 30).output


@on_podman
def test_auto_passes_over_a_docker_without_a_daemon(sandbox_context, tmp_path, monkeypatch):
    (tmp_path / "docker").write_text("#!/bin/sh\necho Cannot connect to the Docker daemon >&2; exit 1")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(container, "_working", set())
    settings = sandbox_context.sandbox
    auto, docker = (settings.model_copy(update={"kind": kind}) for kind in ("auto", "docker"))
    with open_sandbox(dataclasses.replace(sandbox_context, sandbox=auto), settings.image):
        assert len(containers(sandbox_context)) == 1
    with pytest.raises(UsageError, match="Cannot connect to the Docker daemon"):
        open_sandbox(dataclasses.replace(sandbox_context, sandbox=docker))


@on_podman
def test_the_runtime_and_further_arguments_reach_the_container(sandbox_context, opened):
    sandbox = opened(arguments=[*sandbox_context.sandbox.arguments, "--env=EXTRA=yes"])
    assert sandbox.run(["sh", "-c", "echo $EXTRA"], 30).output == "yes\n"
    (details,) = json.loads(subprocess.check_output(["podman", "inspect", *containers(sandbox_context)]))
    assert details["OCIRuntime"].endswith("runc")
    with pytest.raises(RunError, match="no-such-runtime"):
        opened(runtime="no-such-runtime")


@on_podman
def test_a_missing_image_is_the_sandboxs_failure(sandbox_context, opened):
    with pytest.raises(RunError, match="localhost/absent"):
        opened(image="localhost/absent", arguments=["--pull=never"])
    assert remains(sandbox_context) == []
