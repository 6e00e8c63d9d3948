"""`train.lag = 1`: the next step's groups are played while this step trains.

Step N is always played by the weights of step N-2, however the threads are timed, and wherever the run was stopped.
The update takes the second thread, so that the registry, the display and Ctrl-C stay on the first.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ...core.episode import Episode
from ...learning.learner import Update
from ...learning.objectives.grpo import GrpoData
from ...models.cpu.spinning import release_team
from ...models.devices.room import needing_memory
from ...models.policy import Policy
from ...registry.grades import success_metrics
from ...session.states import Position
from ...session.weights import Weights
from .sources import Batch, Source

if TYPE_CHECKING:
    from .grpo import GrpoBatches

GLANCE_SECONDS = 0.05
LOCAL_GAP_EVERY = 10  # Steps. The local sampler shares its cores with that further pass, and cannot fall out of sync.


class StepAhead(Source):
    """Gives the batches of `source`, each played during the update before it."""

    def __init__(self, source: "GrpoBatches", weights: Weights) -> None:
        self._source, self._weights, self._successes = source, weights, source.successes
        self._withdrawn = self._successes.withdrawn  # As it was when the latest batch was made.
        self._ahead: tuple[Position, Batch] | Exception | None = None
        self._metrics: dict[str, float] = {}  # Of the step that trains. The loop records them after its update.

    def batch(self, at: Position) -> Batch:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        if ahead is None or self._successes.withdrawn != self._withdrawn:
            ahead = at, self._play(at, {})  # If validation has withdrawn its successes, from the stored episodes.
        after, batch = ahead
        vars(at).update(vars(after))
        self._metrics = batch.metrics
        return batch

    def during(self, update: Callable[[], Update], following: Position | None) -> Update:
        self._weights.replica.keep_older()  # Also in the last step, for a run that is extended later.
        if following is None:
            return update()
        with self._weights.playing_older() as older:
            self._weights.open_sampler()  # It may compile or measure free memory, which it must do alone.
        played = threading.Event()
        release_team()
        with ThreadPoolExecutor(1) as thread:
            try:
                if older.network.device.type == "cpu":
                    thread.submit(await_free_cores, played)
                updating = thread.submit(update)
                thread.submit(release_team)
                self._play_ahead(following)
                release_team()
                played.set()
                wait([updating])
            except BaseException:
                self._weights.replica.learner.interrupted = True
                played.set()
                raise
        return updating.result()

    def _play_ahead(self, following: Position) -> None:
        withdrawn = self._successes.withdrawn
        try:
            self._ahead = following, self._play(following, self._metrics)
        except Exception as error:  # It is the next step's failure, so this one is still recorded and saved.
            self._ahead = error
        for source in self._successes.withdrawn - withdrawn:
            for name in success_metrics(source):
                self._metrics.pop(name, None)

    def _play(self, at: Position, before: Mapping[str, float]) -> Batch:
        with self._weights.playing_older() as older:
            batch = self._source.batch(at, before)
        self._withdrawn = self._successes.withdrawn
        assert isinstance(batch.data, GrpoData)
        if at.step == 1 or batch.data.off_policy:  # The learner's own weights played it, or another run did.
            return batch
        own = [episode for group in batch.groups for episode in group if episode.turns and not episode.teacher]
        settings = self._source.run_log.settings
        due = settings.sampler.kind != "local" or at.step % LOCAL_GAP_EVERY == 2
        gap = {"sampler_gap": _sampler_gap(older, own[0], settings.rollout.temperature)} if own and due else {}
        return batch._replace(data=replace(batch.data, lagged=True), metrics=batch.metrics | gap)


def await_free_cores(played: threading.Event) -> None:
    """Let sampling go first while it keeps the cores busy, so that the update fills the environments' waits."""
    while True:
        before = time.process_time()
        if played.wait(GLANCE_SECONDS) or time.process_time() - before < GLANCE_SECONDS * torch.get_num_threads() / 3:
            return


@torch.no_grad()
def _sampler_gap(player: Policy, episode: Episode, temperature: float) -> float:
    """How far the sampler's log-probs lie from the learner's pass over the same weights. The update has newer ones."""
    with needing_memory("Memory ran out beside the update. Resume with a lower train.micro_batch_tokens."):
        ours = torch.cat([player.network.logprobs([row], temperature) for row in episode.contexts()]).cpu()
    sampled = torch.tensor([logprob for turn in episode.turns for logprob in turn.logprobs])
    return float((ours - sampled).abs().mean())
