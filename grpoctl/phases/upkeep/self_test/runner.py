"""Running the checks in a child process, within a budget of time, and making a report that is safe to share."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ....core.progress import log
from ....core.scrubbing import notice_environment, scrubbed_error
from ....session.origins.provenance import LIBRARIES, installed_version
from ..doctor import OPTIONAL
from .checks import Check, Outcome
from .plan import machine_check, plan

BUDGET = 460  # Seconds. The rest of eight minutes is for ending the child and deleting its models.
GRACE = 3  # For the child to write where it hangs.
LAST_OUTPUT = 12_000
NO_TIME = "Left out, as time ran out."
LAUNCHER_VARIABLES = ("WORLD_SIZE", "RANK", "LOCAL_RANK")


def self_test(device: str = "auto", budget: float = BUDGET) -> dict[str, Any]:
    """Check `device`, which is a value of `model.device`. `passed` says that nothing failed or was dropped."""
    began = time.monotonic()
    with running(began + budget) as runner:
        found = runner.run([machine_check(device)])
        if machine := found[0]["figures"]:
            found += runner.run(plan(machine["device"], machine["dtype"]))
    libraries = ("grpoctl", *LIBRARIES, *OPTIONAL, "bitsandbytes", "triton")
    return {
        "passed": not any(check["status"] in ("problem", "dropped") for check in found),
        "seconds": time.monotonic() - began,
        "machine": machine,
        "versions": {name: version for name in libraries if (version := installed_version(name))},
        "checks": [check for check in found if check["detail"] != NO_TIME],
        "left_out": [check["name"] for check in found if check["detail"] == NO_TIME],
    }


@contextmanager
def running(deadline: float) -> Iterator["Runner"]:
    notice_environment()
    with (
        tempfile.TemporaryDirectory(prefix="grpoctl-self-test-") as scratch,
        closing(Runner(Path(scratch).resolve(), deadline)) as runner,
    ):
        yield runner


class Runner:
    """Makes checks until `deadline`. A failure may have spoilt the CUDA context, so a new child follows each."""

    def __init__(self, scratch: Path, deadline: float) -> None:
        self._scratch, self._deadline = scratch, deadline
        self._child: Child | None = None

    def run(self, checks: Iterable[Check]) -> list[dict[str, Any]]:
        found = []
        for check in checks:
            began = time.monotonic()
            outcome = self._outcome(check) if began < self._deadline else Outcome("skipped", NO_TIME)
            texts = {
                "detail": self._shareable(outcome.detail),
                "messages": list(map(self._shareable, outcome.messages)),
                "traceback": outcome.traceback and self._shareable(outcome.traceback),
            }
            found.append({"name": check.name, **asdict(outcome), **texts, "seconds": time.monotonic() - began})
        return found

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.end()

    def _outcome(self, check: Check) -> Outcome:
        log.info(f"Checking {check.name}")
        child = self._child = self._child or Child(self._scratch)
        began = time.monotonic()
        seconds = min(check.seconds, self._deadline - began)
        outcome = child.ask(check, max(seconds, 0.01))
        took = time.monotonic() - began
        if not outcome or outcome.failed:
            self.close()
        if outcome:
            return outcome
        if took < seconds:
            return Outcome("problem", f"The process died: {child.ending()}.", traceback=child.output())
        if seconds < check.seconds:
            detail = f"Time ran out after {took:.0f} s of it."
            return Outcome("skipped", detail, traceback=child.output())
        return Outcome("problem", f"It had not ended after {seconds:.0f} s.", traceback=child.output())

    def _shareable(self, text: str) -> str:
        """The text without secrets, and without the folders that could name the user."""
        folders = {
            str(Path.home()): "~",
            str(Path.cwd()): "<here>",
            sys.base_prefix: "<python>",
            sys.prefix: "<python>",
            str(Path(__file__).parents[3]): "<grpoctl>",
            str(self._scratch): "<scratch>",
        }
        for folder in sorted(folders.keys() - {"/", "/usr"}, key=len, reverse=True):
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", folders[folder], text)
        return scrubbed_error(re.sub(r"torchinductor_[^/\s]+", "torchinductor_<user>", text))


class Child:
    """A process that makes checks in `scratch`, offline, with a home of its own and one GPU."""

    def __init__(self, scratch: Path) -> None:
        self._output, self._start = scratch / "output.txt", 0
        self._connection, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES} | {
            "GRPOCTL_HOME": str(scratch / "home"),
            "HF_HOME": str(scratch / "hub"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
            "PYTHONPATH": os.pathsep.join(str(Path(folder).resolve()) for folder in sys.path if folder),
        }
        with theirs, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", f"{__package__}.child", str(theirs.fileno())],
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, check: Check, seconds: float) -> Outcome | None:
        """None if the process died, or had not answered in time."""
        self._start, until = self._output.stat().st_size, time.monotonic() + seconds + GRACE
        with suppress(EOFError, OSError):
            self._connection.send((check, seconds))
            while time.monotonic() < until and self._process.poll() is None:  # Its forks may hold the pipe open.
                if self._connection.poll(0.2):
                    outcome: Outcome = self._connection.recv()
                    return outcome
        return None

    def end(self) -> None:
        """End the process, and the compiler's workers with it."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)  # One that is dying keeps its own status.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A driver can hold even a killed process.
            self._process.wait(GRACE)

    def ending(self) -> str:
        status = self._process.returncode or 0
        return f"{signal.strsignal(-status)} (signal {-status})" if status < 0 else f"exit status {status}"

    def output(self) -> str:
        """The last whole lines that the latest check wrote."""
        text = self._output.read_bytes()[self._start :].decode(errors="replace")
        return text if len(text) <= LAST_OUTPUT else text[-LAST_OUTPUT:].partition("\n")[2]
