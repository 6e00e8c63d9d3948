"""How a phase tells its caller where it stands."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .scrubbing import scrubbed_error


def _scrub(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed_error(record.getMessage()), ()
    return True


log = logging.getLogger("grpoctl")
log.addFilter(_scrub)


@dataclass(frozen=True)
class Progress:
    """`done` of `total` in a `stage` of a run. A training step, or a validation, also brings its `metrics`."""

    run: str
    stage: str
    done: int
    total: int
    metrics: Mapping[str, float] = field(default_factory=dict)


OnProgress = Callable[[Progress], None]
