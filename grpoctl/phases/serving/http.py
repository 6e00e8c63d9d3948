"""`serve`: a policy behind the gateway."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from ...rollout.gateway.request import Refused, Responder
from ...session.session import Result
from .access import check_key
from .served import Chosen, answering


@contextmanager
def over_http(chosen: Chosen, host: str, port: int, key: str | None) -> Iterator[Result]:
    """Listen first, so that a port in use is found before the weights load. Clients that come early wait for them."""
    from ...rollout.gateway.server import listening

    loaded: Future[Responder] = Future()

    def authorise(given: str | None) -> Responder:
        check_key(given, key)
        return loaded.result()  # It blocks the server's loop only while that has nothing to answer with.

    with listening(authorise, host, port, [chosen.name], local_only=not key) as url:
        try:
            with answering(chosen) as responder:
                loaded.set_result(responder)
                names = {"model": chosen.name, "base_model": chosen.settings.model.name}
                yield names | {"base_url": f"{url}/v1", "anthropic_base_url": url}
        finally:
            if not loaded.done():
                loaded.set_exception(Refused("The model did not load.", 503))
