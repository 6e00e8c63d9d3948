"""All that users' programs may rely on, as lines. `python tests/contract.py` adds new ones to contract.txt."""

import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import typer
from typer.testing import CliRunner

import grpoctl
from grpoctl.cli import app
from grpoctl.core.layers import FIELDS

KEPT = Path(__file__).with_name("contract.txt")
HOMES = Path(__file__).with_name("homes")
SMALL = "--steps 1 --learning-rate 0.01"
COMMANDS = [
    "runs",
    "show trained",
    "compare trained",
    "compare trained played warm --force",
    "collect --policy expert --env extract --seeds 0",
    "eval trained",
    f"sft --from-run played {SMALL}",
    f"dpo --from-run played {SMALL}",
    "train --adapter trained --steps 1",
    "sweep --adapter trained --steps 1 --try train.learning_rate=0.01,0.02",
    "resume trained",
    "rescore played --reward length",
    "report trained --out page.html",
    "export trained --out adapter",
    "push trained --hub --repo someone/something --dry-run",
    "check --env extract --model model",
    "doctor --env extract --model model",
    "gc --dry-run",
    "rename stopped halted",
    "rm halted --yes",
]
# Their keys are data, or are listed as settings.
OPEN = {"parts", "outcomes", "settings", "provenance", "info", "by_scenario", "by_difficulty", "policies"}


def json_keys(value, path):
    if isinstance(value, list):
        return {line for item in value for line in json_keys(item, path)}
    if not isinstance(value, dict):
        return set()
    below = (json_keys(item, f"{path}.{key}") for key, item in value.items() if key not in OPEN)
    return {f"{path}.{key}" for key in value}.union(*below)


NO_PLACE = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def signature(name, function):
    """An argument's place matters unless it is given by keyword alone, and so does its having a default."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    return {
        f"python {name}({NO_PLACE.get(p.kind, place)}: {p.name}{'=' * (p.default is not p.empty)})"
        for place, p in parameters
    }


def present():
    """Run in a copy of a kept home's folder."""
    lines = {f"setting {key}" for key in FIELDS}
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts if flag[0] == "-"]
        lines |= {f"command {name} {flag}" for flag in flags}
    for name in grpoctl.__all__:
        value = getattr(grpoctl, name)
        members = [key for key in vars(value) if key[0] != "_"] if inspect.isclass(value) else []
        lines |= {f"python {name}", *(f"python {name}.{key}" for key in members)}
        if inspect.isfunction(value) or hasattr(value, "__dataclass_fields__"):
            lines |= signature(name, value)
    for view in ("runs", "episodes", "metrics"):
        lines |= {f"view {view} {row['cid']}: {row['name']}" for row in grpoctl.sql(f"PRAGMA table_info({view})")}
    for command in COMMANDS:
        result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
        assert result.exit_code == 0 or command.startswith("doctor"), result.output
        lines |= json_keys(json.loads(result.stdout), f"json {command.split()[0]} ")
    return lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(HOMES / "0.1.0", Path(folder, "copy")))
        os.environ |= {"GRPOCTL_HOME": "home", "HF_HUB_OFFLINE": "1"}
        kept = set(KEPT.read_text().splitlines()) if KEPT.exists() else set()
        KEPT.write_text("".join(f"{line}\n" for line in sorted(kept | present())))
