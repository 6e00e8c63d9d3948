"""What grpoctl logs during a check, which is where it tells of a fast path that it gave up."""

import logging
import sys

from ....core.progress import log

DROPS = ("Taking the plain", "FlexAttention is not used")


class Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())
        print(self.said[-1], file=sys.stderr)  # In case the process does not live to send them.


def drops() -> list[str]:
    """The messages of this check that tell of a dropped fast path."""
    said = [message for handler in log.handlers if isinstance(handler, Messages) for message in handler.said]
    return [message for message in dict.fromkeys(said) if any(sign in message for sign in DROPS)]
