import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("dpo")
def dpo(given: Given, json: Json = False) -> None:
    """Learn to prefer the best episode of each group to the worst, or the preferences in a file."""
    deliver_with_progress(lambda watch: grpoctl.dpo(**given, on_progress=watch), json, print_result)
