"""Writes the reference pages from the code: python docs/make_reference.py"""

import ast
import dataclasses
import inspect
import json
import re
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

import grpoctl
from grpoctl.api import options
from grpoctl.cli import app
from grpoctl.core.layers import FIELDS

HEAD = """# Settings

`python docs/make_reference.py` writes this page from the code. Give any setting with `--set SECTION.KEY=VALUE` or in a
TOML file; [Runs](../runs.md#settings) says which source wins. An environment or a recipe may change the defaults
below, and `grpoctl show RUN --json` prints those that a run used.
"""
OPTIONS_HEAD = """# Options

`python docs/make_reference.py` writes this page from the code. Every command but `chat` takes `--json`.
"""
API_HEAD = """# Python API

`python docs/make_reference.py` writes this page from `grpoctl.__all__`, which is the whole public API. A command's
function returns what `--json` prints. [The guide](../python.md) shows them in use.
"""


def settings_page() -> str:
    groups = [options.ENVIRONMENT, options.MODEL, options.PLAYING, options.TRAINING, options.GRPO, options.GENERAL]
    flags = {option.key.rstrip("."): f"`{flag}`" for group in groups for flag, option in group.items()}
    lines = [HEAD]
    for section, keys in groupby(FIELDS, key=lambda key: key.partition(".")[0]):
        lines += [f"## {section}", "", "| key | option | default | meaning |", "|---|---|---|---|"]
        for key in keys:
            field = FIELDS[key]
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = f"{field.description}" + (f" One of: {', '.join(choices)}." if choices else "")
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key.partition('.')[2]}` | {flags.get(key, '')} | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def options_page() -> str:
    """An option that several commands share is described once."""
    group: Any = typer.main.get_command(app)
    users: dict[tuple[str, str], list[str]] = {}
    lines = [OPTIONS_HEAD, "| command | does |", "|---|---|"]
    for name, command in group.commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        words = [p.metavar or (p.name.upper() if p.required else f"[{p.name.upper()}]") for p in arguments]
        lines.append(f"| `{' '.join([name, *words])}` | {' '.join(command.help.split())} |")
        for option in command.params:
            if option not in arguments and option.name != "json" and not option.hidden:
                spelling = f"{', '.join(option.opts + option.secondary_opts)} {option.metavar or ''}".strip()
                users.setdefault((spelling.replace("|", "\\|"), option.help or ""), []).append(name)
    lines += ["", "| option | meaning | commands |", "|---|---|---|"]
    lines += [f"| `{flag}` | {meaning} | {', '.join(names)} |" for (flag, meaning), names in sorted(users.items())]
    return "\n".join(lines) + "\n"


def api_page() -> str:
    lines, said = [API_HEAD], {}
    for name in grpoctl.__all__:
        value = getattr(grpoctl, name)
        lines.append(f"## {name}\n")
        if get_origin(value) is Literal:
            lines.append(f"One of {', '.join(f'`{choice}`' for choice in get_args(value))}.\n")
            continue
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            lines.append(f"```text\n{name}{_signature(value)}\n```\n")
        summary, _, details = (inspect.getdoc(value) or "").partition("\n\n")
        first = said.setdefault(details, name)
        lines += [
            f"{text}\n" for text in (summary, details if first == name else details and f"See `{first}`.") if text
        ]
        if members := _members(value) if inspect.isclass(value) else {}:
            lines += [*(f"- `{key}` {' '.join((text or '').split())}".strip() for key, text in members.items()), ""]
    return "\n".join(lines)


def _members(kind: type) -> dict[str, str | None]:
    """Public methods, properties and documented attributes. Only the source has an attribute's docstring."""
    public = {key: item for key, item in vars(kind).items() if key[0] != "_"}
    members = {f"{key}{_signature(item)}": item.__doc__ for key, item in public.items() if inspect.isfunction(item)}
    members |= {key: item.__doc__ for key, item in public.items() if isinstance(item, property) and item.__doc__}
    for pair in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=text)):
                members[key] = text
    return members


def _signature(value: Any) -> str:
    """Without types, whose spelling differs between versions of Python."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    return re.sub("<factory>", "...", str(inspect.Signature(parameters)))


PAGES = {"settings.md": settings_page, "options.md": options_page, "api.md": api_page}

if __name__ == "__main__":
    for file, render in PAGES.items():
        (Path(__file__).with_name("reference") / file).write_text(render())
