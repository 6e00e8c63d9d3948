"""Running a command's work: messages on stderr, the result on stdout, and the exit status."""

import json
import signal
import sqlite3
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import NoReturn, TypeVar

import typer

from ..core.errors import RunError, UsageError
from ..core.progress import OnProgress, log
from ..core.scrubbing import scrubbed_error
from ..core.streams import descriptor_1_to_stderr
from ..display.console import say, saying

T = TypeVar("T")


def deliver(work: Callable[[], T], as_json: bool, show: Callable[[T], None]) -> T:
    try:
        # A user's environment may print, and so may the programs that it starts.
        with _as_a_command(), redirect_stdout(sys.stderr), descriptor_1_to_stderr() if as_json else nullcontext():
            result = work()
    except UsageError as error:
        _fail(f"Error: {error}", error, 2, as_json)
    except (RunError, OSError, sqlite3.Error) as error:
        _fail(f"Failed: {error}", error, 1, as_json)
    except KeyboardInterrupt as error:
        in_a_run = hasattr(error, "__notes__")  # A run adds how to resume it.
        _fail("Interrupted. Every finished episode is stored." if in_a_run else "Interrupted.", error, 130, as_json)
    except Exception as error:
        say(scrubbed_error("".join(traceback.format_exception(error))))
        _fail(f"Failed: {error!r}", error, 1, as_json)
    if as_json:
        finite = json.loads(json.dumps(result, default=str), parse_constant=lambda _: None)  # JSON has no NaN.
        print(json.dumps(finite))
    else:
        show(result)
    return result


def deliver_with_progress(work: Callable[[OnProgress], T], as_json: bool, show: Callable[[T], None]) -> T:
    from ..display.progress import progress_display

    def watched() -> T:
        with progress_display() as on_progress:
            return work(on_progress)

    return deliver(watched, as_json, show)


def _fail(message: str, error: BaseException, status: int, as_json: bool) -> NoReturn:
    message = scrubbed_error(message)
    say(message, "red" if status != 130 else "")
    for note in getattr(error, "__notes__", []):
        say(scrubbed_error(note))
    if as_json:
        print(json.dumps({"error": message.removeprefix("Error: ").removeprefix("Failed: ")}))
    raise typer.Exit(status)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Warnings become messages, and a scheduler's SIGTERM is taken as Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with saying(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning(str(message))
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
