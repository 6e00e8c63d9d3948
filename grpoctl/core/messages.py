"""Chat messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

PROMPT_KEYS = ("tools", "chat_template_kwargs")
"""What concerns a whole prompt rides in the `extra` of its first message, so that it is stored with the episode."""


@dataclass(frozen=True)
class Message:
    """One chat message. `extra` holds any other keys, such as `name` or `tool_calls`, for the chat template."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: "Message | Mapping[str, Any]") -> "Message":
        """Accept a message or its dict form."""
        if isinstance(value, Mapping):
            extra = {key: item for key, item in value.items() if key not in ("role", "content")}
            value = cls(value.get("role", ""), value.get("content") or "", extra)
        if not (isinstance(value, cls) and value.role and isinstance(value.content, str)):
            raise TypeError(f"a message needs a role and a string as its content, not {value!r:.200}")
        return value

    def to_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.extra}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


def with_system(prompt: Sequence[Message], system: str | None) -> list[Message]:
    """Put `system` first, or before the text of the prompt's own system message. Most templates take only one."""
    if not (system and prompt):
        return list(prompt)
    first, *rest = prompt
    if first.role == "system":
        return [replace(first, content=f"{system}\n\n{first.content}"), *rest]
    moved = {key: value for key, value in first.extra.items() if key in PROMPT_KEYS}
    kept = {key: value for key, value in first.extra.items() if key not in PROMPT_KEYS}
    return [Message("system", system, moved), replace(first, extra=kept), *rest]
