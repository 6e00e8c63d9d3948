"""Settings from TOML: a user's file, or a recipe."""

import re
import tomllib
from importlib import resources
from pathlib import Path

from ..core.errors import UsageError, unknown
from ..core.layers import MAX_DEPTH, Layer, flatten
from .text import decode

DEFAULT_CONFIG = Path("grpoctl.toml")
# The parser's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(rf"""^[\[ \t]*+(?:[\w"' -]++\.){{{4 * MAX_DEPTH}}}[^=\]\n]*+[=\]]""", re.MULTILINE)


def read_config(path: str | Path) -> Layer:
    too_deep = f"{path} nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it."
    try:
        text = decode(Path(path).expanduser().read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if _DEEP_KEY.search(text):
        raise UsageError(too_deep)
    try:
        return flatten(tomllib.loads(text))
    except RecursionError:
        raise UsageError(too_deep) from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error


def read_recipe(name: str) -> Layer:
    folder = resources.files("grpoctl.templates") / "recipes"
    recipes = {file.name.removesuffix(".toml"): file for file in folder.iterdir()}
    if name not in recipes:
        raise unknown("recipe", name, recipes)
    return flatten(tomllib.loads(recipes[name].read_text(encoding="utf-8")))
