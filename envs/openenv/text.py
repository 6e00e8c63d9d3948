"""Between a server's JSON and a policy's text."""

import json
from collections.abc import Mapping
from typing import Any

# Every action and observation inherits these. They are for the trainer, and `metadata` may hold the solution.
HIDDEN = ("metadata", "reward", "done")

Schema = Mapping[str, Any]


def instructions(action: Schema, observation: Schema) -> str:
    shown = {"properties": _fields(action), **{key: action[key] for key in ("required", "$defs") if key in action}}
    lines = [f"Reply with one JSON object that fits this schema: {_json(_untitled(shown))}"]
    if only := _only_field(action):
        lines.append(f"Or reply with just the value of {only}.")
    notes = [
        f"{name}: {field['description']}" for name, field in _fields(observation).items() if "description" in field
    ]
    return "\n".join([*lines, *(["You will see:", *notes] if notes else [])])


def rendered(observation: Mapping[str, Any]) -> str:
    """A line for each field that has a value."""
    seen = {name: value for name, value in observation.items() if name not in HIDDEN and value is not None}
    lines = [f"{name}: {value if isinstance(value, str) else _json(value)}" for name, value in seen.items()]
    return "\n".join(lines) or "(nothing to see)"


def action_of(reply: str, schema: Schema) -> dict[str, Any] | None:
    """The JSON object in the reply, else the reply as the value of the one field that the action needs."""
    text, only = reply.strip(), _only_field(schema)
    found = _decoded(text[text.find("{") : text.rfind("}") + 1])
    if isinstance(found, dict) and (only is None or only in found):
        return {name: value for name, value in found.items() if name != "metadata"}
    if only is None or not text:
        return None
    field = _fields(schema)[only]
    takes_text = any(option.get("type") == "string" for option in field.get("anyOf", [field]))
    value = None if takes_text else _decoded(text)
    return {only: text.encode(errors="replace").decode() if value is None else value}


def _fields(schema: Schema) -> dict[str, Any]:
    return {name: field for name, field in schema.get("properties", {}).items() if name not in HIDDEN}


def _only_field(schema: Schema) -> str | None:
    names = schema.get("required") or list(_fields(schema))
    return str(names[0]) if len(names) == 1 else None


def _untitled(value: Any) -> Any:
    """Pydantic repeats each name as a title, which costs tokens. A field that is called `title` is no string."""
    if isinstance(value, dict):
        return {key: _untitled(item) for key, item in value.items() if not (key == "title" and isinstance(item, str))}
    return value


def _decoded(text: str) -> Any:
    """None also for NaN and lone surrogates, which Python reads but a server cannot echo."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
