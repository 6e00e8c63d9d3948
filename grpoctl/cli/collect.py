import grpoctl

from .options import ENVIRONMENT, GENERAL, MODEL, PLAYING, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result


@sharing(Environment=ENVIRONMENT, Model=MODEL, Playing=PLAYING, Settings=GENERAL)
def collect(given: Given, json: Json = False) -> None:
    """Play tasks, and store the episodes."""
    deliver_with_progress(lambda watch: grpoctl.collect(**given.arguments(), on_progress=watch), json, print_result)
