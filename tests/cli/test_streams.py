"""A run does not depend on anyone reading what it prints."""

import json
import os
import subprocess
import sys

import pytest

TALKATIVE = """
    import sys
    def reply(messages):
        print("out")
        print("err", file=sys.stderr)
        return "a"
    def score(completion):
        return len(reply([]))
"""
COLLECT = f"{sys.executable} -m grpoctl collect --policy p.py:reply --reward p.py:score --seeds 0:2 --json"


@pytest.fixture
def unread():
    """A pipe whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("redirection", ["<&- 2>&-", "2>/dev/full", ">&2"])
def test_a_run_ends_well_with_a_broken_closed_or_full_stream(cli, write, unread, redirection):
    write("p.py", TALKATIVE)
    done = subprocess.run(f"{COLLECT} {redirection}", shell=True, stdout=subprocess.PIPE, stderr=unread)
    result = cli.json("show", "run1")["result"]
    assert (done.returncode, result["scored"]) == (0, 16)
    assert redirection == ">&2" or json.loads(done.stdout) == result


def test_results_that_cannot_be_written_are_a_failure(home):
    done = subprocess.run(f"{sys.executable} -m grpoctl runs --json >/dev/full", shell=True, capture_output=True)
    assert done.returncode == 1 and b"No space left" in done.stderr


def test_a_broken_stderr_does_not_end_a_run_from_python(home, unread):
    program = "import grpoctl; print(grpoctl.collect(policy='expert', seeds='0:2', num_generations=2)['scored'])"
    assert subprocess.check_output([sys.executable, "-c", program], stderr=unread) == b"4\n"
