"""The live page's routes. They only read, and answer only the page itself."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Mapping

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from ..core.errors import RunError, UsageError, unknown
from ..core.hosting import LOOPBACK
from ..core.images import NAME
from ..core.places import IMAGES, home_path
from ..core.scrubbing import scrubbed_error
from ..registry.home import home_exists, open_home
from ..reporting.page import chart_library, render_page
from ..reporting.sheets import strict_json
from ..session.tokens import Decoder, remembering_decoder
from .questions import ANSWERS, BEFORE_ANY_RUN, Asked, Question

Endpoint = Callable[[Request], Awaitable[Response]]

HEADERS = {
    "content-security-policy": "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
CHECK_EVERY = 100_000
"""SQLite's instructions between two looks at whether the page still waits."""


def application() -> Starlette:
    page, library, decoder = render_page("grpoctl"), chart_library().encode(), remembering_decoder()

    async def index(_: Request) -> Response:
        return Response(page, media_type="text/html", headers={"cache-control": "no-store"})

    async def charts(_: Request) -> Response:
        return Response(library, media_type="text/javascript", headers={"cache-control": "max-age=86400"})

    async def answer(request: Request) -> Response:
        name, given, left = request.path_params["question"], dict(request.query_params), threading.Event()
        answering = asyncio.create_task(asyncio.to_thread(_answered, name, given, decoder, left))
        leaving = asyncio.create_task(_until_gone(request))
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        left.set()
        leaving.cancel()
        return answering.result() if answering.done() else Response(status_code=204)

    routes = {"/": index, "/plotly.js": charts, "/images/{name}": _image, "/api/{question}": answer}
    return Starlette(routes=[Route(path, _for_the_page(endpoint)) for path, endpoint in routes.items()])


async def _image(request: Request) -> Response:
    """An image is named by its hash, so the browser may keep it."""
    name = request.path_params["name"]
    if not (NAME.fullmatch(name) and (file := home_path() / IMAGES / name).is_file()):
        return PlainTextResponse("The home has no such image.", 404)
    return FileResponse(file, headers={"cache-control": "max-age=86400, immutable"})


def _for_the_page(endpoint: Endpoint) -> Endpoint:
    """Another site's page in the user's browser can reach loopback too, but that site is then the Origin or Host."""

    async def guarded(request: Request) -> Response:
        host = request.headers.get("host", "")
        if not LOOPBACK.fullmatch(host) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("This is served only to its own page, at a loopback address.", 403, HEADERS)
        response = await endpoint(request)
        response.headers.update(HEADERS)
        return response

    return guarded


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _answered(name: str, given: Mapping[str, str], decoder: Decoder, left: threading.Event) -> Response:
    """An answer with its processor time, by which the page paces itself. A query ends when nobody waits for it."""
    began = time.thread_time()
    try:
        if name not in ANSWERS:
            raise unknown("question", name, ANSWERS)
        asked = Asked.model_validate(given)
        if name in BEFORE_ANY_RUN and not asked.runs and not home_exists():
            text = strict_json(BEFORE_ANY_RUN[name])
        else:
            with open_home() as home:
                home.db.set_progress_handler(left.is_set, CHECK_EVERY)
                text = strict_json(ANSWERS[name](Question(home, asked, decoder)))
    except ValidationError as error:
        first = error.errors()[0]
        return PlainTextResponse(f"{first['loc'][0]}: {first['msg']}.", 400)
    except (UsageError, RunError, OSError, sqlite3.Error) as error:
        return PlainTextResponse(scrubbed_error(str(error)), 400 if isinstance(error, UsageError) else 500)
    timing = f"cpu;dur={1000 * (time.thread_time() - began):.1f}"
    return Response(text, media_type="application/json", headers={"server-timing": timing, "cache-control": "no-store"})
