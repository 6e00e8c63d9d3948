"""The gateway's routes: from an HTTP request to a responder, and from its items to the HTTP reply."""

import asyncio
import json
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...core.hosting import LOOPBACK
from ...core.progress import log
from .dialects.chat_completions import ChatCompletions
from .dialects.messages import Messages
from .dialects.reading import Json
from .dialects.responses import Responses
from .dialects.writing import Dialect
from .request import Authorise, ChatReply, Delta, Refused, Responder

DIALECTS: Sequence[type[Dialect[Any]]] = (ChatCompletions, Responses, Messages)
MAX_BODY_BYTES = 16 * 2**20
LINGER_SECONDS = 10

# No connection is kept. Agents seldom close their clients, which would use up this process's files, and a client that
# episodes share fails on a connection from another episode's event loop.
CLOSE = {"connection": "close"}
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"connection", b"close")]


def gateway(authorise: Authorise, models: Sequence[str], local_only: bool) -> Starlette:
    def admit(request: Request) -> Responder:
        if local_only:
            _refuse_web_pages(request)
        return authorise(_key(request))

    async def list_models(request: Request) -> Response:
        admit(request)
        listed = _spoken(request).models(models)
        if (name := request.path_params.get("name")) is None:
            return _json(listed)
        if name not in models:
            raise Refused(f"There is no model {name!r} here. See /v1/models.", 404)
        return _json(listed["data"][models.index(name)])

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, Refused):
            served = ", ".join(f"POST {dialect.path}" for dialect in DIALECTS)
            problem = f"{request.method} {request.url.path} is not served. These are: {served} and GET /v1/models."
            error = Refused(problem, getattr(error, "status_code", 404))
        return _Error(_spoken(request), error)

    noticed: set[str] = set()
    routes = [Route(each.path, _Endpoint(each, admit, noticed), methods=["POST"]) for each in DIALECTS]
    routes += [Route("/v1/models", list_models), Route("/v1/models/{name:path}", list_models)]
    return Starlette(routes=routes, exception_handlers={Refused: refuse, 404: refuse, 405: refuse})


class _Endpoint:
    """One dialect's route. It is plain ASGI, since a responder must learn whether its reply was sent."""

    def __init__(self, dialect: type[Dialect[Any]], admit: Callable[[Request], Responder], noticed: set[str]) -> None:
        self._dialect, self._admit, self._noticed = dialect, admit, noticed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        out = _Outlet(request, send, self._dialect)
        try:
            await self._answer(request, out)
        except (ClientDisconnect, asyncio.CancelledError):
            await out.fail(Refused("The request was cancelled.", 503))  # To a client that has gone, nothing is sent.
        except Refused as refused:
            await out.fail(refused)
        except Exception as error:
            log.error(_without_key(f"The gateway failed on a request.\n{traceback.format_exc()}", request))
            await out.fail(Refused(_without_key(f"The gateway failed: {type(error).__name__}: {error}", request), 500))

    async def _answer(self, request: Request, out: "_Outlet") -> None:
        respond = self._admit(request)
        notices: set[str] = set()
        body = self._dialect.reads.read(await _content(request), notices)
        asked = replace(body.request(), retry=request.headers.get("x-stainless-retry-count", "0") not in ("", "0"))
        for notice in sorted(notices - self._noticed):
            log.warning(notice)
        self._noticed |= notices

        exchange = self._dialect(body)
        watch = asyncio.create_task(_cancel_when_gone(request, asyncio.current_task()))
        try:
            async with aclosing(respond(asked)) as items:
                async for item in items:
                    await out.write(exchange, item)
                    if out.finished:
                        watch.cancel()  # From here on every client looks gone.
        finally:
            watch.cancel()
        if not out.finished:
            raise RuntimeError("the responder ended without a reply")


class _Outlet:
    """Sends one reply. A stream starts only with its first item, so that a refusal before that has its own status."""

    def __init__(self, request: Request, send: Send, dialect: type[Dialect[Any]]) -> None:
        self._request, self._send, self._dialect = request, send, dialect
        self._streaming: Dialect[Any] | None = None
        self.finished = False

    async def write(self, exchange: Dialect[Any], item: Delta | ChatReply) -> None:
        if not exchange.body.stream:
            if isinstance(item, ChatReply):
                await self._whole(_json(exchange.whole(item)))
            return
        first = [] if self._streaming else [*exchange.start(item.prompt_tokens if isinstance(item, ChatReply) else 0)]
        events = [*first, *exchange.events(item)]
        if not self._streaming:
            await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._streaming = exchange
        await self._events(events, last=isinstance(item, ChatReply))

    async def fail(self, refused: Refused) -> None:
        if self.finished:
            return
        if self._streaming:
            await self._events(self._streaming.fail(refused), last=True)
        else:
            await self._whole(_Error(self._dialect, refused))

    async def _whole(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)
        self.finished = True

    async def _events(self, events: Iterable[str], last: bool) -> None:
        await self._send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": not last})
        self.finished = last


class _Error(Response):
    """An error, after which the client hangs up first: one that is still sending its body would otherwise lose it."""

    def __init__(self, dialect: type[Dialect[Any]], refused: Refused) -> None:
        super().__init__(json.dumps(dialect.error(refused)), refused.status, CLOSE, "application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                await _gone(receive)
        await send({"type": "http.response.body"})


async def _content(request: Request) -> bytes:
    too_large = Refused(f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    return bytes(content)


async def _gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _cancel_when_gone(request: Request, answering: asyncio.Task[Any] | None) -> None:
    await _gone(request.receive)
    if answering:
        answering.cancel()


def _refuse_web_pages(request: Request) -> None:
    """A page in the user's browser can reach loopback too, but its own site is then the Origin or the Host."""
    for header in ("host", "origin"):
        if not LOOPBACK.fullmatch(request.headers.get(header, "localhost")):
            problem = f"The {header} {request.headers[header]!r} is not this machine. A server with a key would answer."
            raise Refused(problem, 403)


def _key(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return request.headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "") or None


def _without_key(text: str, request: Request) -> str:
    key = _key(request) or ""
    return text.replace(key, "[key]") if len(key) >= 8 else text  # A shorter one is a stand-in such as "x".


def _spoken(request: Request) -> type[Dialect[Any]]:
    """The dialect of a request that came by no dialect's own route."""
    return Messages if "anthropic-version" in request.headers or Messages.path in request.url.path else ChatCompletions


def _json(content: Json) -> Response:
    """Unlike Starlette's JSONResponse, this takes whatever a model wrote, such as NaN or half a surrogate pair."""
    return Response(json.dumps(content), 200, CLOSE, "application/json")
