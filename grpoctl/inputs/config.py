"""Settings from TOML: a user's file, or a recipe."""

import tomllib
from importlib import resources
from pathlib import Path

from ..core.errors import UsageError, unknown
from ..core.layers import Layer, flatten

DEFAULT_CONFIG = Path("grpoctl.toml")


def read_config(path: str | Path) -> Layer:
    try:
        raw = Path(path).expanduser().read_bytes()
        return flatten(tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error


def read_recipe(name: str) -> Layer:
    folder = resources.files("grpoctl.templates") / "recipes"
    recipes = {file.name.removesuffix(".toml"): file for file in folder.iterdir()}
    if name not in recipes:
        raise unknown("recipe", name, recipes)
    return flatten(tomllib.loads(recipes[name].read_text(encoding="utf-8")))
