import grpoctl

from .options import GENERAL, MODEL, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result
from .warm_start_options import EVALUATION, WARM_START


@sharing(Training=WARM_START, Model=MODEL, Evaluation=EVALUATION, Settings=GENERAL)
def sft(given: Given, json: Json = False) -> None:
    """Imitate the best episodes of a run, or the examples in a file."""
    deliver_with_progress(lambda watch: grpoctl.sft(**given.arguments(), on_progress=watch), json, print_result)
