"""The report as one HTML file that needs nothing else."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from ..core.figures import number
from .sheets import printable


def render_page(values: Mapping[str, Any]) -> str:
    """Render the page. Its content security policy lets only its own script and style run, and lets nothing load."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"number": number, "base64": _base64}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script, style = _template("report.js"), _template("report.css")
    policy = f"default-src 'none'; img-src data:; script-src {_hash(script)}; style-src {_hash(style)}"
    page = environment.from_string(_template("report.html.jinja"))
    return page.render(values, script=Markup(script), style=Markup(style), policy=policy)


def _template(name: str) -> str:
    return (files("grpoctl.templates") / name).read_text(encoding="utf-8")


def _shown(value: object) -> object:
    if value is None:
        return ""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _hash(source: str) -> str:
    return f"'sha256-{_base64(hashlib.sha256(source.encode()).digest())}'"
