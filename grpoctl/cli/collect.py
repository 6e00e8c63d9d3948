import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("collect")
def collect(given: Given, json: Json = False) -> None:
    """Play tasks, and store the episodes."""
    deliver_with_progress(lambda watch: grpoctl.collect(**given, on_progress=watch), json, print_result)
