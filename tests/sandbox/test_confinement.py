"""What code that a policy wrote can and cannot do."""

import json
import os
import site
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def python(sandbox, code, *arguments, timeout=30):
    return sandbox.run([sandbox.python, "-c", textwrap.dedent(code), *map(str, arguments)], timeout)


def test_an_endless_loop_that_ignores_signals_is_back_within_two_seconds_of_the_limit(opened, marker):
    sandbox = opened()
    began = time.monotonic()
    done = python(sandbox, "import signal\nsignal.signal(15, signal.SIG_IGN)\nwhile 1: pass", marker.word, timeout=0.5)
    assert 0.5 <= time.monotonic() - began < 2.5
    assert done.timed_out and done.status != 0
    assert marker.processes() == []


def test_a_background_sleeper_neither_holds_up_its_command_nor_outlives_it(opened, marker):
    sandbox = opened()
    bystander = sandbox.start([sandbox.python, "-uc", "while 1: print(input())"])
    daemon = """
        import os, time
        ready, tell = os.pipe()
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                os.write(tell, b"asleep")
                time.sleep(600)
            os._exit(0)
        print(os.read(ready, 10).decode())
    """
    done = python(sandbox, daemon, marker.word)
    assert (done.status, done.output, done.timed_out) == (0, "asleep\n", False)
    assert marker.processes() == []
    assert bystander.ask("still here", 30) == "still here"


def test_a_read_from_stdin_ends_at_once(opened):
    done = python(opened(), "input()")
    assert "EOFError" in done.output and not done.timed_out


def test_endless_output_is_capped(opened, marker):
    sandbox = opened(output_kb=8)
    began = time.monotonic()
    done = python(sandbox, "print('first')\nwhile 1: print('x' * 9999)", marker.word, timeout=1)
    assert time.monotonic() - began < 3
    assert done.timed_out and done.truncated and len(done.output) == 8192
    assert marker.processes() == []


def test_capped_output_keeps_its_start_and_its_end(opened):
    done = python(opened(output_kb=1), "print('first' + 'x' * 500_000 + 'last')")
    assert done.output.startswith("first") and done.output.endswith("last\n") and done.truncated


def test_endless_memory_ends_the_command_and_not_the_sandbox(opened):
    sandbox = opened(memory_mb=100)
    done = python(sandbox, "kept = [b'x' * (10 << 20) for _ in range(200)]")
    assert "MemoryError" in done.output or "memory limit" in done.output
    assert python(sandbox, "print(len(b'x' * (20 << 20)))").output == "20971520\n"


def test_the_memory_limit_covers_all_processes_together(opened, marker):
    hogs = "import os, time\nos.fork(); os.fork()\nkept = b'x' * (40 << 20)\ntime.sleep(600)"
    done = python(opened(memory_mb=100), hogs, marker.word)
    assert (done.status, done.timed_out) == (137, False) and "memory limit" in done.output
    assert marker.processes() == []


def test_processes_are_limited(opened, marker):
    forks = """
        import os, time
        for _ in range(100):
            if os.fork() == 0:
                time.sleep(600)
        time.sleep(5)
    """
    sandbox = opened(processes=16)
    done = python(sandbox, forks, marker.word)
    assert "BlockingIOError" in done.output or "process limit" in done.output
    assert marker.processes() == []
    assert python(sandbox, "print(1)").output == "1\n"


def test_the_disk_limit_covers_the_workdir_and_tmp_together(opened):
    fill = """
        import sys, time
        for name in sys.argv[1:]:
            with open(name, "wb") as file:
                file.write(b"x" * (6 << 20))
        time.sleep(0.3 if len(sys.argv) == 2 else 10)
    """
    assert python(opened(disk_mb=10), fill, "a").status == 0
    done = python(opened(disk_mb=10), fill, "a", "/tmp/b")
    assert "No space left" in done.output or "disk limit" in done.output


def test_nothing_of_the_host_is_seen(opened, tmp_path, monkeypatch):
    secret = tmp_path / "home" / "token"
    secret.parent.mkdir()
    secret.write_text("hunter2")
    monkeypatch.setenv("HOME", str(secret.parent))
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("ftp_proxy", "http://user:hunter2@127.0.0.1:1")
    look = """
        import json, os, sys
        pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
        seen = [path for path in sys.argv[1:] if os.path.exists(path)]
        print(json.dumps([dict(os.environ), os.listdir(os.path.expanduser("~")), seen, len(pids)]))
    """
    output = python(opened(), look, secret, secret.parent, __file__, pytest.__file__, "/home", "/etc/shadow").output
    variables, home, seen, processes = json.loads(output)
    assert "PATH" in variables and "hunter2" not in output
    assert (home, seen, processes) == ([".python"], [], 2)


def test_only_pytest_and_the_standard_library_import(opened):
    look = """
        import glob, importlib.util, os, sqlite3, ssl, sys
        print([name for name in ("pytest", "pydantic", "grpoctl", "pip") if importlib.util.find_spec(name)])
        print(glob.glob(os.path.dirname(os.__file__) + "/*-packages/*"))
    """
    assert python(opened(), look).output == "['pytest']\n[]\n"


def test_a_listener_on_the_host_is_not_reached(opened):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        done = python(opened(), connect)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert "ConnectionRefusedError" in done.output or "unreachable" in done.output
        assert subprocess.run([sys.executable, "-c", connect]).returncode == 0


def test_libraries_import_and_cannot_be_changed(opened, tmp_path):
    (tmp_path / "answer.py").write_text("VALUE = 42")
    sandbox = opened(libraries=[tmp_path])
    code = "import answer; print(answer.VALUE); open(answer.__file__, 'w')"
    done = sandbox.run([sandbox.python, "-I", "-c", code], 30)
    assert done.output.count("42\n") == 1 and "Read-only file system" in done.output


def test_the_supervisor_can_be_neither_killed_nor_spoken_for(opened):
    sandbox = opened()
    meddle = """
        import os
        assert os.getppid() == 1
        for number in (2, 15, 19, 9):
            os.kill(1, number)
        os.readlink("/proc/1/fd/1")
    """
    assert "PermissionError: [Errno 13]" in python(sandbox, meddle).output
    assert python(sandbox, "print(1)").output == "1\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without privileges")
@pytest.mark.parametrize("sandbox_settings", ["bubblewrap"], indirect=True)
def test_all_of_this_holds_without_privileges(sandbox_settings):
    nobody = {"user": 65534, "group": 65534, "extra_groups": [], "capture_output": True, "text": True}
    start = f"import site; site.addsitedir({site.getsitepackages()[0]!r}); import grpoctl, pytest"
    with tempfile.TemporaryDirectory() as scratch:
        os.chown(scratch, 65534, 65534)
        variables = {"PATH": "/usr/bin:/bin", "HOME": scratch, "TMPDIR": scratch, "PYTHONPATH": str(TESTS)}
        nobody |= {"cwd": scratch, "env": variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
        for program in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
            if subprocess.run(["env", program, "-c", start], **nobody).returncode == 0:
                break
        else:
            pytest.skip("no Python here lets another user import this checkout")
        options = ["-q", "-p", "sandbox_fixtures", "-p", "no:cacheprovider", f"--confcutdir={TESTS / 'sandbox'}"]
        chosen = ["-k", "bubblewrap and not privileges", __file__, str(TESTS / "sandbox" / "test_supervised.py")]
        done = subprocess.run([program, "-c", f"{start}; exit(pytest.main())", *options, *chosen], **nobody)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
