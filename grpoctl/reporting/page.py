"""The one page behind `ui` and `report`. Its script draws answers, which it asks a server for or finds in the page."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from .sheets import strict_json

Shown = dict[str, Any]

SCRIPTS = (
    *("text", "numbers", "address", "offline", "panels", "charts", "curves", "results"),
    *("transcripts", "episodes", "tasks", "settings", "sweeps", "runs", "main"),
)


def chart_library() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def render_page(title: str, stored: Mapping[str, Any] | None = None) -> str:
    """The live page, or with `stored` answers a file that needs nothing else.

    Its content security policy lets only its own scripts run, and lets nothing load from elsewhere. Plotly writes
    styles of its own.
    """
    script = "\n".join(['"use strict";', *(_part(f"{name}.js") for name in SCRIPTS)])
    library = chart_library() if stored else ""
    sources = f"{_hash(library)}; img-src data:" if stored else "'self'; connect-src 'self'; img-src 'self' data:"
    policy = f"default-src 'none'; base-uri 'none'; style-src 'unsafe-inline'; script-src {_hash(script)} {sources}"
    inline = {"script": script, "library": library, "style": _part("page.css"), "stored": embedded(stored)}
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(_part("page.html.jinja"))
    return page.render({name: Markup(text) for name, text in inline.items()}, title=title, policy=policy)


def embedded(value: object) -> str:
    """JSON that cannot end the script element that holds it."""
    return strict_json(value).replace("<", "\\u003c")


def _part(name: str) -> str:
    return (files("grpoctl.templates") / "page" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
