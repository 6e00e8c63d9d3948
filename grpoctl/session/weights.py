"""A run's model: its tokenizer, its weights and their sampler. Each loads on demand, so refusals are quick."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import RunError, UsageError
from ..core.mixture import Name, sources_of
from ..core.progress import log
from ..core.settings import RolloutSettings
from ..rollout.samplers.sampler import Sampler
from ..rollout.sight import SERVED, Sight
from .origins.references import Reference
from .run_log import RunLog
from .settings.sampling import local_sampler, server_sampler
from .tokens import base_of

if TYPE_CHECKING:
    from ..learning.scoring import Scorer
    from ..models.base import Base
    from ..models.policy import Policy
    from ..rollout.chat import Chat
    from .replica import Replica


def open_chat(base: "Base", settings: RolloutSettings, obstacle: str | None = None) -> "Chat":
    """An `obstacle` says why this run cannot show images, even to a model that takes them."""
    from ..rollout.chat import Chat

    max_context = settings.max_context or base.context_limit
    if max_context > base.context_limit:
        raise UsageError(f"rollout.max_context is {max_context}, but {base.name} takes {base.context_limit} tokens.")
    return Chat(base.tokenizer, base.stop_ids, max_context, settings, Sight(base.vision, obstacle))


class Weights:
    """`start` is the policy that the run starts from. Servers live as long as `held`."""

    replica: "Replica"  # From the first `load`.
    scorer: "Scorer | None" = None  # The model of --distill-from, while the policy trains.

    def __init__(self, run_log: RunLog, start: Reference, held: ExitStack) -> None:
        self._run_log, self.start, self._held = run_log, start, held
        self._chats: dict[Name, Chat] = {}
        self._policy: Policy | None = None
        self._servers: Sampler | None = None

    def load_chat(self, source: Name = None) -> "Chat":
        """The tokenizer, with the prompting of a source or else that of the whole run."""
        if source not in self._chats:
            settings = sources_of(self._run_log.settings).get(source, self._run_log.settings)
            self._chats[source] = open_chat(self._base, settings.rollout, self._obstacle_to_images)
        return self._chats[source]

    @cached_property
    def _obstacle_to_images(self) -> str | None:
        run_log, settings = self._run_log, self._run_log.settings
        if settings.sampler.kind in ("vllm", "sglang"):
            return SERVED
        if isinstance(self._base.vision, str) or not settings.distill.share:
            return None
        from .scorers import obstacle_to_images

        return obstacle_to_images(run_log, self._base.vision)

    @cached_property
    def _base(self) -> "Base":
        """Load the tokenizer, once. That pins it, and settles the model's revision."""
        run_log, settings = self._run_log, self._run_log.settings
        run_log.report("Loading", 0, 1)
        base = base_of(run_log.home, run_log.run)
        if base.added_tokens and settings.sampler.kind in ("vllm", "sglang"):
            raise UsageError(
                f"{self.start.exact} adds tokens, which a server cannot load with an adapter. Use --sampler local, "
                f"or give --model its merged copy: grpoctl export {self.start.exact} --merged --out DIR"
            )
        run_log.pin("tokenizer", base.tokenizer.get_vocab())
        run_log.amend({"model.revision": base.revision})
        return base

    def load(self, folder: Path | None, trainable: bool = False) -> "Policy":
        """Make the weights in `folder`, on the base, the policy that plays from now on."""
        self.load_chat()
        from .replica import replica_for  # It brings in torch.

        self._run_log.report("Loading", 0, 1)
        open_scorer = None
        if trainable and self._run_log.settings.distill.share:
            from .scorers import checked_scorer

            open_scorer = checked_scorer(self._run_log, self._base, self.start, self._held)
        self.replica = self.replica if self._policy else replica_for(self._run_log.run.kind)
        features = self._policy.fixed_features if self._policy else None
        self._policy = self.scorer = None  # So that the old weights are freed first.
        self._policy = self.replica.load(self._run_log.settings, folder, trainable, self._base.added_tokens)
        if features and self._policy.images:  # The final test shows the start's images again, to a checkpoint.
            self._policy.images.features = features
        self.scorer = open_scorer(self._policy) if open_scorer else None
        self._run_log.report("Loading", 1, 1)
        return self._policy

    @contextmanager
    def playing_older(self) -> Iterator["Policy"]:
        """Play for a while with the weights from before the latest update, which no update touches."""
        assert self.replica.older is not None
        present, self._policy = self._policy, self.replica.older
        try:
            yield self._policy
        finally:
            self._policy = present

    def open_sampler(self) -> Sampler:
        self.load_chat()
        if (run_log := self._run_log).settings.sampler.kind == "auto":
            run_log.amend({"sampler.kind": "vllm" if self._try_vllm() else "local"})  # A resume does not choose again.
        if run_log.settings.sampler.kind == "local":
            return local_sampler(self._loaded(), run_log.settings.sampler.compile)
        return self._open_servers()

    def _open_servers(self) -> Sampler:
        if not self._servers:
            folder = self._run_log.home.folder(self._run_log.name)
            self._servers = server_sampler(self._held, self._run_log.settings, folder, self._loaded, self._save)
        return self._servers

    def _try_vllm(self) -> bool:
        self._loaded()  # Its failures are not the server's.
        sees = not isinstance(self._base.vision, str)
        cause = "vLLM would be sent no images." if sees else "vLLM cannot load an adapter's added tokens."
        try:
            if not (sees or self._base.added_tokens):
                self._open_servers()
                return True
        except (RunError, UsageError) as error:
            cause = str(error)
        log.warning(f"{cause}\nSampling in this process instead.")
        return False

    def _save(self, folder: Path) -> None:
        playing = self._loaded()
        (playing if playing is self.replica.older else self.replica).save(folder)

    def _loaded(self) -> "Policy":
        return self._policy or self.load(self.start.folder)
