import grpoctl

from .options import GENERAL, MODEL, Given, Json, sharing
from .outcome import deliver_with_progress
from .tables import print_result
from .warm_start_options import DPO, EVALUATION, WARM_START


@sharing(Training=WARM_START | DPO, Model=MODEL, Evaluation=EVALUATION, Settings=GENERAL)
def dpo(given: Given, json: Json = False) -> None:
    """Learn to prefer the best episode of each group to the worst, or the preferences in a file."""
    deliver_with_progress(lambda watch: grpoctl.dpo(**given.arguments(), on_progress=watch), json, print_result)
