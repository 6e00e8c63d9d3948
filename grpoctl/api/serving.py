"""Serving a checkpoint over HTTP, and opening the policies that `chat` talks to."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ..core.layers import Layer, without
from ..core.progress import log
from ..display.console import saying
from ..phases.serving.access import required_key
from ..phases.serving.http import over_http
from ..phases.serving.served import answering, choose
from ..phases.serving.talk import Talk
from ..session.session import Result
from ..session.settings.configuration import Asked
from .functions import Config, Settings
from .keywords import layer_of, with_ref
from .options import options_of


def serve(ref: str | Path | None = None, **arguments: Any) -> None:
    """Answer requests until Ctrl-C. It takes the arguments of `serving`."""
    with nullcontext() if log.hasHandlers() else saying(), serving(ref, **arguments) as served:
        log.info(f"Serving {served['model']} at {served['base_url']}")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


@contextmanager
def serving(
    ref: str | Path | None = None,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key_variable: str | None = None,
    settings: Settings = None,
    config: Config = None,
    **options: Any,
) -> Iterator[Result]:
    """Serve `ref` for as long as a `with` block, which gets its `base_url`, `anthropic_base_url` and `model`.

    With neither `ref` nor `model`, that is the latest finished training run. Port 0 is any free one. Options as
    keywords, and `settings` by dotted keys, are those of the model and its sampling.
    """
    key = required_key(host, api_key_variable)
    with over_http(choose(Asked(_layer("serve", ref, settings, options), config=config)), host, port, key) as served:
        yield served


@contextmanager
def talking(ref: str | None, against: str | None, config: Config = None, **options: Any) -> Iterator[list[Talk]]:
    """A conversation with `ref`, and one with `against`. The options hold for both, unless `model` stands for `ref`."""
    layer = _layer("chat", ref, None, options)
    shared = layer if layer.get("model.adapter") else without(layer, "model.name")
    layers = [layer] if against is None else [layer, shared | {"model.adapter": against}]
    chosen = [choose(Asked(each, config=config)) for each in layers]
    with ExitStack() as held:
        yield [Talk(policy.name, held.enter_context(answering(policy))) for policy in chosen]


def _layer(command: str, ref: str | Path | None, settings: Settings, options: dict[str, Any]) -> Layer:
    layer = with_ref(layer_of(options_of(command), settings, options), ref)
    return {key: str(value) if isinstance(value, Path) else value for key, value in layer.items()}
