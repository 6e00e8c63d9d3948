"""Settings as flat layers of dotted keys, which are merged and then checked."""

from collections.abc import Mapping
from typing import Any, get_origin

from pydantic import ValidationError

from .errors import UsageError, unknown
from .settings import Settings

Layer = dict[str, Any]

MAX_DEPTH = 64

FIELDS = {
    f"{section}.{name}": field
    for section, holder in Settings.model_fields.items()
    for name, field in holder.annotation.model_fields.items()  # type: ignore[union-attr]
}
# These hold a user's own keys, which merge one by one.
OPEN = {"env.args": "KEY", "reward.args": "NAME.KEY", "rollout.chat_template_kwargs": "KEY"}
OPEN_DEPTH = {setting: 3 + keys.count(".") for setting, keys in OPEN.items()}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Layer:
    """Nested tables, dotted keys or a mix of both, as one layer. An unknown key is an error."""
    layer: Layer = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        parts = key.split(".")
        setting = ".".join(parts[:2])
        if isinstance(value, Mapping) and len(parts) < OPEN_DEPTH.get(setting, 2):
            layer |= flatten(value, f"{key}.")
        elif setting in FIELDS and len(parts) == OPEN_DEPTH.get(setting, 2):
            layer[key] = _shallow(key, value)
        elif setting in OPEN_DEPTH:
            raise UsageError(f"{key} is not a setting. Write {setting}.{OPEN[setting]}=VALUE.")
        elif elsewhere := [known for known in FIELDS if known.endswith(f".{parts[-1]}")]:
            raise UsageError(f"Unknown setting {key!r}. Did you mean {' or '.join(map(repr, elsewhere))}?")
        else:
            raise unknown("setting", key, FIELDS)
    return layer


def _shallow(key: str, value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = (item for item in level if isinstance(item, Mapping | list))
        if not (level := [part for item in nested for part in (item.values() if isinstance(item, Mapping) else item)]):
            return value
    raise UsageError(f"{key} nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def within(layer: Layer, *prefixes: str) -> Layer:
    """The keys that are, or lie under, one of `prefixes`."""
    dotted = tuple(f"{prefix}." for prefix in prefixes)
    return {key: value for key, value in layer.items() if f"{key}.".startswith(dotted)}


def without(layer: Layer, *prefixes: str) -> Layer:
    dropped = within(layer, *prefixes)
    return {key: value for key, value in layer.items() if key not in dropped}


def build(layer: Layer) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in layer.items():
        if key in ("rollout.stop", "env.mcp") and isinstance(value, str):  # Its commas and spaces are text.
            value = [value]
        elif key in FIELDS and get_origin(FIELDS[key].annotation) is list and isinstance(value, str | int):
            value = [item.strip() for item in str(value).split(",") if item.strip()]
        *tables, name = key.split(".")
        table = nested
        for table_name in tables:
            table = table.setdefault(table_name, {})
        table[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        raise UsageError(f"{key} cannot be {first['input']!r}: {first['msg'].removeprefix('Input ')}.") from error


def parse(stored: Mapping[str, Any]) -> Settings:
    """Make `Settings` of the tables that the registry keeps for a run."""
    return build(flatten(stored))


def changed(settings: Settings, layer: Layer) -> Settings:
    return build(flatten(settings.model_dump()) | layer)
