"""Reading `pytest -rA` into the test names and statuses that R2E-Gym's rows expect."""

import re
from collections.abc import Mapping

STATUSES = ("PASSED", "FAILED", "ERROR")
COLOUR = re.compile(r"\x1b\[[0-9;]*m|\r")


def normalised(statuses: Mapping[str, str]) -> dict[str, str]:
    """Where cut names collide, the last in sorted order stands, as it does in R2E-Gym."""
    plain = {COLOUR.sub("", name): status for name, status in statuses.items()}
    return {name.split(" - ")[0]: plain[name] for name in sorted(plain)}


def statuses_in(log: str) -> dict[str, str]:
    """Captured output comes before pytest's own summary, so only the last summary counts."""
    _, found, summary = COLOUR.sub("", log).rpartition("short test summary info")
    statuses = {}
    for line in summary.split("\n") if found else ():
        # R2E-Gym looks for the status anywhere in the line, and so passes a test that fails with the message PASSED.
        status, _, rest = line.partition(" ")
        if status in STATUSES:
            node = rest if status == "PASSED" else rest.split(" - ")[0]
            statuses[".".join(node.split("::")[1:])] = status
    return normalised(statuses)
