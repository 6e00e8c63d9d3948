"""Opening the model of `--distill-from`: checked and pinned before any weights load, then loaded beside the policy."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from ..core.errors import RunError, UsageError, unknown
from ..core.progress import log
from ..core.settings import Settings
from ..learning.batches import Example
from ..learning.scoring import Scorer, score_locally
from ..models.base import Base, describe_base
from ..models.policy import Policy
from ..models.sharing import bare_copy, leaves_base_alone
from ..models.vision import Vision
from ..rollout.samplers.servers import Unreachable, Vllm
from .origins.distill_source import LocalSource, find_source
from .origins.provenance import Changed, weights_hash
from .origins.references import Reference
from .run_log import RunLog

PIN = "distill_source"
PROBE = "The 7 hills of Rome stand east of the river, and def add(a, b): return a + b is a function."
PROBE_TOKENS, PROBE_GAP = 16, 0.1
OTHER_VOCABULARY = (
    "{} has another vocabulary than {}, so it cannot score the policy's tokens. Give --distill-from a model with the "
    "same tokenizer, or learn from its text: `collect` with it, then `sft --from-run`."
)


def checked_scorer(run_log: RunLog, base: Base, start: Reference, held: ExitStack) -> Callable[[Policy], Scorer]:
    """Refuse a source that cannot score the tokens of `base`. Gives what opens it, once the policy is loaded."""
    settings = run_log.settings
    if settings.distill.server:
        server = held.enter_context(closing(Vllm(settings.distill.server, settings.sampler.timeout)))
        scorer = _served(run_log, base, server)
        return lambda _: scorer
    source = find_source(run_log.home, settings.distill.source or "", settings.model)
    theirs = _described(source)
    rows, our_rows = (one.config.get_text_config().vocab_size for one in (theirs, base))
    if theirs.tokenizer.get_vocab() != base.tokenizer.get_vocab() or rows < our_rows:  # More rows are only padding.
        raise UsageError(OTHER_VOCABULARY.format(source.exact, base.name))
    _check_context(settings, base, theirs.context_limit)
    run_log.pin(PIN, [source.weights.fingerprint(), weights_hash(theirs.name), theirs.revision])
    if theirs.tokenizer.chat_template != base.tokenizer.chat_template:
        log.warning(f"{source.exact} has another chat template. It scores conversations in the policy's.")
    same_base = (theirs.name, theirs.revision) == (base.name, base.revision)
    same_base &= source.model.load_in_4bit == settings.model.load_in_4bit
    if same_base and source.weights.fingerprint() == start.fingerprint():
        log.warning(f"{source.exact} is the starting policy itself, so it has nothing to teach.")
    return partial(_local, settings, source, theirs, start.folder, same_base)


def obstacle_to_images(run_log: RunLog, vision: Vision) -> str | None:
    """Why the source cannot score contexts with the images of the policy's `vision`, if it cannot."""
    settings, cure = run_log.settings, "Distil from a local model with the policy's own processor."
    if settings.distill.server:
        return f"the server of --distill-from is sent only token ids. {cure}"
    theirs = _described(find_source(run_log.home, settings.distill.source or "", settings.model)).vision
    alike = isinstance(theirs, Vision) and theirs.agrees_with(vision)
    return None if alike else f"{settings.distill.source} does not take images as the policy does. {cure}"


def _described(source: LocalSource) -> Base:
    try:
        return describe_base(source.model, source.weights.folder)
    except UsageError as error:
        raise UsageError(f"--distill-from {source.exact}: {str(error).replace('--model', 'it')}") from error


def _check_context(settings: Settings, base: Base, theirs: float) -> None:
    if (ours := settings.rollout.max_context or base.context_limit) > theirs:
        raise UsageError(
            f"{settings.distill.source} scores up to {theirs} tokens, and the policy's context has {ours}. "
            f"Use --set rollout.max_context={theirs}"
        )


def _local(
    settings: Settings, source: LocalSource, base: Base, start: Path | None, same_base: bool, policy: Policy
) -> Scorer:
    folder = source.weights.folder
    plain = policy.peft is not None and not policy.network.sharded and settings.model.loader == "transformers"
    shared = same_base and plain and leaves_base_alone(start) and leaves_base_alone(folder)
    beside = "on the policy's own base" if shared else "loaded beside the policy"
    log.info(f"Distilling from {source.exact}, {beside}.")
    network = Policy(base, source.model, folder, loaded=bare_copy(policy) if shared else None).network
    network.flex_from = None  # It may be compiled again in any pass, which would disturb an update on another thread.
    return partial(score_locally, network, settings.rollout.temperature, settings.train)


def _served(run_log: RunLog, base: Base, server: Vllm) -> Scorer:
    try:
        with _answering():
            name, context = _served_model(run_log, server)
            if not _same_vocabulary(server, name, base):
                raise UsageError(OTHER_VOCABULARY.format(f"{name} at {server.url}", base.name))
            _check_context(run_log.settings, base, context - 1)  # vLLM scores a prompt only as it adds a token to it.
            probe = server.score(base.tokenizer.encode(PROBE)[:PROBE_TOKENS], name).result()
    except RunError as error:
        raise UsageError(str(error)) from error
    run_log.pin(PIN, name)
    first = run_log.run.provenance.get("distill_probe", probe)  # Its weights cannot be hashed.
    if statistics.fmean(abs(then - now) for then, now in zip(first, probe, strict=True)) > PROBE_GAP:
        raise Changed(run_log.name, [PIN])
    run_log.note(distill_probe=first)
    log.info(f"Distilling from {name}, at {server.url}.")
    return partial(_score_on_server, server, name)


def _served_model(run_log: RunLog, server: Vllm) -> tuple[str, float]:
    """Settle which of the server's models is meant, and give its name and its context."""
    try:
        models = json.loads(server.call("/v1/models"))["data"]
        names, context = [str(model["id"]) for model in models], int(models[0]["max_model_len"])
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{server.url} does not answer as vLLM does, which --distill-from needs.") from None
    if "://" in (name := run_log.settings.distill.source or ""):
        if len(names) > 1:
            raise UsageError(
                f"{server.url} serves {', '.join(names)}. "
                f"Choose one: --distill-from NAME --set distill.server={server.url}"
            )
        run_log.amend({"distill.source": (name := names[0])})
    if name not in names:
        raise unknown(f"model of {server.url}", name, names)
    return name, context


def _same_vocabulary(server: Vllm, name: str, base: Base) -> bool:
    """Compare the text of every id. Spaces do not count, as versions of transformers tidy them differently."""
    ids = list(range(len(base.tokenizer)))
    theirs = json.loads(server.call("/detokenize", {"model": name, "tokens": ids}))["prompt"]
    return bool(theirs.replace(" ", "") == base.tokenizer.decode(ids).replace(" ", ""))


def _score_on_server(server: Vllm, name: str, examples: Sequence[Example]) -> list[list[float]]:
    asked = [[(server.score(ids, name), places) for ids, places in example.rows] for example in examples]
    with _answering():
        return [[answer.result()[place - 1] for answer, places in rows for place in places] for rows in asked]


@contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise RunError(
            f"The server of --distill-from does not answer ({error}). Start it, or move it: --set distill.server=URL"
        ) from None
