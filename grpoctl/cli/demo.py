from typing import Any

import grpoctl

from ..display.console import line
from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("demo")
def demo(given: Given, json: Json = False) -> None:
    """Teach a small model to answer in JSON, in minutes on a CPU, and test it before and after."""
    deliver_with_progress(
        lambda watch: grpoctl.train(**given, recipe="demo", config="", on_progress=watch), json, _print
    )


def _print(result: dict[str, Any]) -> None:
    print_result(result)
    line(f"To read what it wrote: grpoctl show {result['run']}", "dim")
