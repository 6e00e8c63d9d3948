"""Giving a command its options."""

import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..api.options import PANELS, keyword
from ..core.source_entries import with_weight
from ..display.console import say
from ..inputs.text import LINE_BREAK

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
Given = dict[str, Any]
"""The options that were given, as keywords of the command's Python function."""

SOURCES = ("env", "data")
TEXTS = ("system", "prefill", "stop")


def _with_line_breaks(typed: str | list[str]) -> str | list[str]:
    """Turn `\\n`, which a shell hands on as two characters, into a line break."""
    return re.sub(LINE_BREAK, "\n", typed) if isinstance(typed, str) else [re.sub(LINE_BREAK, "\n", t) for t in typed]


def _as_sources(typed: list[str]) -> object:
    """Several become pairs, as a list of strings is also how Python gives prompts."""
    return [with_weight(text) for text in typed] if typed[1:] else typed[0]


def _without_types(parameters: list[Any]) -> list[Any]:
    """Hide types in the help, where Typer would show `<bool>` beside a flag as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def _with_empty_values(args: list[str], optional: list[str]) -> list[str]:
    """Give "" to an option whose value may be left out, and was. Typer knows no such options."""
    pairs = itertools.pairwise([*args, "-"])
    return [f"{word}=" if word in optional and following.startswith("-") else word for word, following in pairs]


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse an option that is given twice, of which the parser would silently keep the last value."""
        args = _with_empty_values(args, [p.opts[0] for p in self.params if (p.metavar or "").startswith("[")])
        order = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter[Any](order).items():
            if count > 1 and option.opts[0] == "--data" and not option.multiple:
                ctx.fail(f"--data was given {count} times, but a warm start reads one file of examples. Join them.")
            if count > 1 and not (option.multiple or option.is_flag):
                say(f"Warning: {option.opts[0]} was given {count} times. The last one counts.", "yellow")
        return super().parse_args(ctx, args)


def sharing(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options of the command `name`, in help panels, and pass their values as the parameter `given`."""
    options = {keyword(flag): (flag, o, title) for title, panel in PANELS[name].items() for flag, o in panel.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {key: value for key in options if (value := values.pop(key)) is not None}
            given |= {key: _as_sources(given[key]) for key in SOURCES if isinstance(given.get(key), list)}
            command(given=given | {key: _with_line_breaks(given[key]) for key in TEXTS if key in given}, **values)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "given"]
        for key, (flag, option, title) in options.items():
            details = typer.Option(
                flag, metavar=option.metavar or None, help=option.help, hidden=option.hidden, rich_help_panel=title
            )
            annotation = Annotated[option.type | None, details]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
