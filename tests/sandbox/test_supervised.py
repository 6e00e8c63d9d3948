"""The interface, as an environment uses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from grpoctl import RunError

ECHO = "import sys\nfor n, line in enumerate(sys.stdin): print('noise', file=sys.stderr); print(n, line, end='')"


def test_a_command_gives_its_status_and_both_streams(opened):
    sandbox = opened(workdir="/deep/folder")
    done = sandbox.run(["sh", "-c", "pwd; echo $WORD >&2; exit 3"], 30, {"WORD": "é"})
    assert (done.status, done.output, done.timed_out, done.truncated) == (3, "/deep/folder\né\n", False, False)
    assert sandbox.run(["no-such-program"], 30).status == 127
    assert sandbox.run(["sh", "-c", "null\0byte"], 30).status == 127
    assert sandbox.run(["sh", "-c", "kill -9 $$"], 30).status == 137


def test_pytest_runs_on_written_files(opened):
    sandbox = opened()
    sandbox.write({"tests/test_it.py": b"def test_good(): pass\ndef test_bad(): assert 0\n"})
    assert "1 failed, 1 passed" in sandbox.run([sandbox.python, "-m", "pytest", "-q"], 60).output


def test_files_come_back_as_they_went_in(opened):
    sandbox = opened()
    files = {"a/b/c.bin": bytes(range(256)) * 9000, "a/empty": b"", "naïve name": b"\r\n"}
    sandbox.write(files | {"/tmp/outside": b"x"})
    assert sandbox.read() == files
    assert sandbox.read("a/b") == sandbox.read("a/b/c.bin") == {"a/b/c.bin": files["a/b/c.bin"]}
    assert sandbox.read("/tmp/outside") == {"/tmp/outside": b"x"}
    assert sandbox.read("missing") == {}
    with pytest.raises(OSError, match="null"):
        sandbox.write({"null\0byte": b""})


def test_planted_links_pipes_and_huge_files_trip_neither_read_nor_write(opened):
    sandbox = opened()
    sandbox.write({"/tmp/target/file": b"untouched", "locked/kept": b"kept"})
    plant = """import os
os.symlink("/tmp/target/file", "link"); os.symlink("/tmp/target", "folder"); os.symlink("loop", "loop")
os.mkfifo("pipe"); os.makedirs("tree/branch"); os.chmod("locked", 0)
open("huge", "wb").truncate(400 << 20)"""
    assert sandbox.run([sandbox.python, "-c", plant], 30).status == 0
    assert sandbox.read() == {"locked/kept": b"kept"}
    assert sandbox.read("folder/file") == sandbox.read("link") == sandbox.read("pipe") == {}
    files = dict.fromkeys(["link", "folder/file", "loop/file", "pipe", "tree", "huge", "locked/kept"], b"new")
    sandbox.write(files)
    assert sandbox.read() == files
    assert sandbox.read("/tmp/target") == {"/tmp/target/file": b"untouched"}


def test_a_kept_process_remembers_across_lines_and_other_commands(opened):
    sandbox = opened()
    process = sandbox.start([sandbox.python, "-uc", ECHO])
    assert process.ask("é", 30) == "0 é"
    assert sandbox.run(["sh", "-c", "while :; do :; done"], 0.1).timed_out
    assert process.ask("x" * 300_000, 30) == "1 " + "x" * 300_000
    process.kill()
    process.kill()
    assert process.ask("again", 30) is None


@pytest.mark.parametrize(
    ("code", "timeout"), [("while 1: pass", 0.3), ("pass", 600), ("while 1: print('x' * 99999, end='')", 600)]
)
def test_a_kept_process_that_hangs_ends_or_floods_is_dead(opened, marker, code, timeout):
    sandbox = opened()
    assert sandbox.start([sandbox.python, "-c", code, marker.word]).ask("x" * 300_000, timeout) is None
    assert marker.processes() == []


def test_a_sandbox_outlives_the_thread_that_opened_it(opened):
    with ThreadPoolExecutor(1) as pool:
        sandbox = pool.submit(opened).result()
    assert sandbox.run([sandbox.python, "-c", "import time; time.sleep(0.1)"], 30).status == 0


def test_closing_from_another_thread_ends_a_command_as_an_error_and_not_a_result(opened, marker, eventually):
    sandbox = opened()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, [sandbox.python, "-c", "import time; time.sleep(600)", marker.word], 600)
        eventually(marker.processes)
        sandbox.close()
        with pytest.raises(RunError, match="closed"):
            running.result(30)
    assert marker.processes() == []
    with pytest.raises(RunError, match="closed"):
        sandbox.read()
