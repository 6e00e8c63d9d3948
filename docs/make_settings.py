"""Writes settings.md from the code: python docs/make_settings.py"""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from grpoctl.cli import options
from grpoctl.core.layers import FIELDS

HEAD = """# Settings

`python docs/make_settings.py` writes this page from the code. Give any setting with `--set SECTION.KEY=VALUE` or in a
TOML file; [commands](commands.md#settings) says which source wins. An environment or a recipe may change the defaults
below, and `grpoctl show RUN --json` prints those that a run used.
"""


def render() -> str:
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


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(render())
