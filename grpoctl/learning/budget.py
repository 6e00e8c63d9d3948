"""How much a pass of the update may compute at once: what free memory holds, and less after it has run out."""

from dataclasses import replace

from ..core.errors import RunError
from ..core.progress import log
from ..core.settings import TrainSettings
from ..models.devices.footprint import Footprint, footprint, learners_share, usual_sizes
from ..models.devices.room import free_memory
from ..models.logprobs import CHUNK_LOGITS
from ..models.policy import Policy

NOTHING_LEFT = (
    "The update ran out of memory on a single example of {tokens} tokens, with nothing left to try. Free the device "
    "and resume, or start again with a lower rollout.max_context, with --load-in-4bit or with a smaller model."
)
SHARDED = (
    "The update ran out of memory. Resume with a lower train.micro_batch_tokens, with train.gradient_checkpointing or "
    "with more processes; or start again with a lower rollout.max_context."
)


class Budget:
    """Sizes a learner's passes, and sets its policy's head and checkpointing to match."""

    def __init__(self, policy: Policy, train: TrainSettings, grouped: bool) -> None:
        self._policy, self._network, self._train, self._grouped = policy, policy.network, train, grouped
        self._room: tuple[Footprint, int] | None = None  # On a GPU, from the first update on: any server is up by then.
        self._limit: int | None = None  # Once memory has run out.
        if train.gradient_checkpointing:
            policy.enable_gradient_checkpointing()

    def tokens(self, longest: int, reserved: int) -> int:
        """A micro-batch's tokens. `reserved` bytes are free now, but the optimiser will take them."""
        network = self._network
        sizes = usual_sizes(self._train, network.device.type, longest if self._grouped else 0)
        if network.device.type != "cpu":
            kept, free = self._room or self._measure(reserved)
            sizes = kept.fitted(replace(sizes, checkpointing=network.checkpointing), longest, free)
            if not self._room:
                self._room, network.chunk_logits = (kept, free), sizes.logits
            if sizes.checkpointing and self._can_checkpoint():
                self._checkpoint(f"An example of {longest} tokens would not fit in memory.")
            elif sizes.checkpointing and not network.checkpointing:
                sizes = replace(sizes, tokens=longest)
        tokens = self._train.micro_batch_tokens or sizes.tokens
        return min(tokens, self._limit or tokens)

    def ran_out(self, tokens: int, examples: int, with_gradients: bool) -> None:
        """Make the next try need less than the micro-batch that failed, or fail the run."""
        network, logits = self._network, self._network.chunk_logits
        if network.sharded:  # The other processes are waiting inside that pass.
            raise RunError(SHARDED)
        network.chunk_logits = max(logits // 2, CHUNK_LOGITS)
        if examples > 1:
            self._limit = max(1, tokens // 2)
            log.warning(f"Out of memory. Going on with micro-batches of {self._limit} tokens.")
        elif with_gradients and self._can_checkpoint():
            self._checkpoint("Out of memory on a single example.")
        elif network.chunk_logits >= logits:
            raise RunError(NOTHING_LEFT.format(tokens=tokens))

    def _measure(self, reserved: int) -> tuple[Footprint, int]:
        network = self._network
        kept = footprint(network.model, network.dtype.itemsize, self._policy.rank)
        return kept, learners_share(free_memory(network.device) - reserved, self._train)

    def _can_checkpoint(self) -> bool:
        network = self._network
        return network.model.supports_gradient_checkpointing and not (network.checkpointing or network.sharded)

    def _checkpoint(self, cause: str) -> None:
        self._policy.enable_gradient_checkpointing()
        self._limit = None  # A token now takes a fraction of what it did.
        log.warning(f"{cause} Going on with gradient checkpointing.")
