"""The process that makes the checks. It writes its stacks if it crashes, and also ends itself if it hangs."""

import faulthandler
import logging
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from ....core.progress import log
from .checks import Check, Dropped, Outcome, Skipped
from .messages import Messages, drops


def attempt(check: Check) -> Outcome:
    log.addHandler(messages := Messages())
    try:
        outcome: Outcome = pkgutil.resolve_name(check.function)(**check.arguments)
    except Skipped as reason:
        outcome = Outcome("skipped", str(reason))
    except Dropped as path:
        outcome = Outcome("dropped", " ".join(drops()) or f"{path} is not in use.")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        outcome = Outcome("problem", f"{type(error).__name__}: {first_line}", traceback=traceback.format_exc())
    finally:
        log.removeHandler(messages)
    return replace(outcome, messages=list(dict.fromkeys(messages.said)))


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    log.setLevel(logging.INFO)
    log.propagate = False
    with Connection(descriptor) as connection, suppress(EOFError):
        while True:
            check, seconds = connection.recv()
            faulthandler.dump_traceback_later(min(seconds, 10**6), exit=True)
            outcome = attempt(check)
            faulthandler.cancel_dump_traceback_later()
            connection.send(outcome)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
