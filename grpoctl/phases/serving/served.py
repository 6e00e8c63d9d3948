"""Opening the policy that `serve` and `chat` answer with. It belongs to no run, and nothing is stored."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.errors import UsageError
from ...core.layers import flatten
from ...core.progress import log
from ...core.settings import Settings
from ...registry.home import home_exists, open_home
from ...registry.runs import latest_trained
from ...rollout.gateway.request import Responder
from ...rollout.players import model_for
from ...rollout.serving.batcher import Batcher
from ...rollout.serving.responder import LiveResponder
from ...rollout.sight import SERVED
from ...session.launch import import_loader
from ...session.origins.references import Reference
from ...session.settings.configuration import Asked, configure_policy
from ...session.settings.sampling import local_sampler, server_sampler
from ...session.settings.secrets import with_secrets
from ...session.weights import open_chat

DEFAULTS = {"rollout.max_new_tokens": 2048, "sampler.compile": False}


@dataclass(frozen=True)
class Chosen:
    """A policy, with the settings that it answers by."""

    settings: Settings
    start: Reference

    @property
    def name(self) -> str:
        run, step = self.start.run, self.start.step
        return f"{run.name}@0" if run and step == 0 else self.start.exact or self.settings.model.name or ""


def choose(asked: Asked) -> Chosen:
    """With no REF and no model, that is the latest finished training run, if there is one."""
    with tempfile.TemporaryDirectory() as empty, open_home(True, None if home_exists() else Path(empty)) as home:
        given = flatten(asked.settings)
        if not (given.get("model.adapter") or given.get("model.name")) and (run := latest_trained(home)):
            log.info(f"Nothing was named: using {run.name}, the latest finished training run.")
            asked = replace(asked, settings=given | {"model.adapter": run.name})
        settings, start = configure_policy(home, asked, DEFAULTS)
    return Chosen(with_secrets(settings, "eval"), start)


@contextmanager
def answering(chosen: Chosen) -> Iterator[Responder]:
    """Load the policy, and sample for its responder on a thread of its own."""
    settings, folder, rollout = chosen.settings, chosen.start.folder, chosen.settings.rollout
    import_loader(settings)
    from ...models.base import describe_base  # They bring in torch.
    from ...models.policy import Policy

    base = describe_base(settings.model, folder)
    if base.added_tokens and settings.sampler.kind != "local":
        raise UsageError(f"{chosen.name} adds tokens, which a server cannot load with an adapter. Use --sampler local.")
    chat = open_chat(base, rollout, None if settings.sampler.kind == "local" else SERVED)
    policy = Policy(base, settings.model, folder)
    with ExitStack() as held:
        if settings.sampler.kind == "local":
            sampler = local_sampler(policy, settings.sampler.compile)
        else:
            scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="grpoctl-serve-")))
            sampler = server_sampler(held, settings, scratch, lambda: policy, policy.save)
        with sampler.serving():  # A server proves here that it runs these weights.
            pass
        batcher = Batcher(rollout.max_concurrency)
        with batcher.running(sampler):
            yield LiveResponder(model_for(chat, sampler, rollout, rollout.temperature), rollout.system, batcher)
