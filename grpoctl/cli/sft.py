import grpoctl

from .options import Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing("sft")
def sft(given: Given, json: Json = False) -> None:
    """Imitate the best episodes of a run, or the examples in a file."""
    deliver_with_progress(lambda watch: grpoctl.sft(**given, on_progress=watch), json, print_result)
