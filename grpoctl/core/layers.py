"""Settings as flat layers of dotted keys, which are merged and then checked."""

from collections.abc import Mapping
from typing import Any, get_origin

from pydantic import ValidationError

from .errors import UsageError, unknown
from .mixture import naming
from .settings import SOURCE_SECTIONS, Settings
from .source_entries import MIX, by_name, check_source_name

Layer = dict[str, Any]

MAX_DEPTH = 64

FIELDS = {
    f"{section}.{name}": field
    for section, holder in Settings.model_fields.items()
    if section != MIX
    for name, field in holder.annotation.model_fields.items()  # type: ignore[union-attr]
}
# These hold a user's own keys, which merge one by one.
OPEN = {
    "env.args": "KEY",
    "reward.args": "NAME.KEY",
    "rollout.chat_template_kwargs": "KEY",
    "model.processor_kwargs": "KEY",
}
OPEN_DEPTH = {setting: 3 + keys.count(".") for setting, keys in OPEN.items()}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Layer:
    """Nested tables, dotted keys or a mix of both, as one layer. An unknown key is an error."""
    layer: Layer = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        parts = key.split(".")
        setting = ".".join(parts[:2])
        if key == MIX and not isinstance(value, Mapping):  # Like --env, a list sets aside what lies below it.
            layer = {"env.name": MIX} | layer | flatten({MIX: by_name(value)})
        elif parts[0] == MIX and parts[1:]:
            layer |= _of_a_source(parts[1], {".".join(parts[2:]): value} if parts[2:] else value)
        elif isinstance(value, Mapping) and len(parts) < OPEN_DEPTH.get(setting, 2):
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


def _of_a_source(name: str, values: Any) -> Layer:
    if not isinstance(values, Mapping):
        raise UsageError(
            f"{MIX}.{name} is not a setting. Write {MIX}.SOURCE.KEY, or in a config [[{MIX}]] above each source."
        )
    check_source_name(name)
    with naming(name):
        own = flatten({key: value for key, value in values.items() if key != "weight"})
        if shared := without(own, *SOURCE_SECTIONS):
            raise UsageError(f"{min(shared)} is for the whole run. Set it outside [[{MIX}]].")
    weight = {"weight": values["weight"]} if "weight" in values else {}
    return as_source(name, weight | own)


def as_source(name: str, layer: Layer) -> Layer:
    return {f"{MIX}.{name}.{key}": value for key, value in layer.items()}


def of_source(layer: Layer, name: str) -> Layer:
    """Undo `as_source`, without the weight."""
    return {plain_key(key): value for key, value in within(layer, f"{MIX}.{name}").items() if key.count(".") > 2}


def source_names(layer: Layer) -> list[str]:
    return list(dict.fromkeys(key.split(".")[1] for key in within(layer, MIX)))


def everywhere(layer: Layer, *prefixes: str) -> list[str]:
    """These prefixes, and the same within each of the layer's sources."""
    return [*prefixes, *(f"{MIX}.{name}.{prefix}" for name in source_names(layer) for prefix in prefixes)]


def spread(layer: Layer, settings: Settings) -> Layer:
    """A change to a stored mixture, with what it says of all sources said of each."""
    own = within(layer, *SOURCE_SECTIONS)
    return {key: value for name in settings.mix for key, value in as_source(name, own).items()} | layer


def plain_key(key: str) -> str:
    """A source's setting as a plain run names it: `mix.maths.rollout.stop` is `rollout.stop`."""
    return key.split(".", 2)[2] if key.startswith(f"{MIX}.") else key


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
        own = plain_key(key)
        if own in ("rollout.stop", "env.mcp") and isinstance(value, str):  # Its commas and spaces are text.
            value = [value]
        elif own in FIELDS and get_origin(FIELDS[own].annotation) is list and isinstance(value, str | int):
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
        key = ".".join(map(str, first["loc"][: 4 if first["loc"][0] == MIX else 2]))
        raise UsageError(f"{key} cannot be {first['input']!r}: {first['msg'].removeprefix('Input ')}.") from error


def parse(stored: Mapping[str, Any]) -> Settings:
    """Make `Settings` of the tables that the registry keeps for a run."""
    return build(flatten(stored))


def changed(settings: Settings, layer: Layer) -> Settings:
    return build(flatten(settings.model_dump()) | layer)
