"""Chat messages, and the thinking in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, zip_longest
from typing import Any

from .images import Image
from .parts import read_part
from .thinking import END_THINK, GEMMA, THINK, with_tags

TEMPLATE_ARGS = "chat_template_kwargs"
PROMPT_KEYS = ("tools", TEMPLATE_ARGS)
"""What concerns a whole prompt rides in the `extra` of its first message, so that it is stored with the episode."""

IN_THOUGHT = "in_thought"
"""True in the `extra` of a reply that begins inside a thinking block, which the chat template opened."""

PREFILL = "prefill"
"""True in the `extra` of an assistant message that ends a prompt and is the start of the reply."""

CALLS = "native_calls"
"""In the `extra` of a stored reply: its tool calls, where only the model's own format reads them from its text."""

QUOTED = "quoted"
"""True in the `extra` of an assistant message that an agent gave, and that was not sampled in this place."""

IMAGE_PLACE = "\ufffc"
"""Unicode's object replacement character. It stands for each image in the content of a message that has any."""

# Fenced code and tool calls are matched only to be passed over: a tag in one is text.
_TAGS = re.compile(r"</?think>|```.*?(?:```|\Z)|<(tool_call|function)[>=].*?(?:</\1>|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Message:
    """One chat message. `extra` holds any other keys, such as `name` or `tool_calls`, for the chat template.

    `images` takes whatever `Image.of` does. They go before the text, unless `content` has a U+FFFC for each. In the
    dict form, the content may also be a list of text and image parts.
    """

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[Any] = ()

    def __post_init__(self) -> None:
        given = self.images
        if isinstance(self.extra, Mapping) and "images" in self.extra:
            extra = dict(self.extra)
            given = extra.pop("images") or given
            object.__setattr__(self, "extra", extra)
        images = tuple(map(Image.of, given if isinstance(given, list | tuple) else [given]))
        object.__setattr__(self, "images", images)
        if images and self.content.count(IMAGE_PLACE) != len(images):
            object.__setattr__(self, "content", IMAGE_PLACE * len(images) + _without_places(self.content))

    @classmethod
    def from_parts(
        cls, role: str, parts: Iterable[str], extra: Mapping[str, Any] | None = None, between: str = ""
    ) -> "Message":
        """A message of texts and `Image`s, in their order. Texts in a row are joined by `between`."""
        runs = [(is_image, list(run)) for is_image, run in groupby(parts, lambda part: isinstance(part, Image))]
        images = [image for is_image, run in runs if is_image for image in run]
        plain = _without_places if images else str
        content = "".join(IMAGE_PLACE * len(run) if is_image else plain(between.join(run)) for is_image, run in runs)
        return cls(role, content, extra or {}, images)

    @classmethod
    def of(cls, value: "Message | Mapping[str, Any]") -> "Message":
        """Accept a message or its dict form."""
        if isinstance(value, Mapping):
            extra = {key: item for key, item in value.items() if key not in ("role", "content")}
            role, content = value.get("role", ""), value.get("content") or ""
            if isinstance(content, list):
                first = cls(role, "", extra)
                value = cls.from_parts(role, [*first.images, *map(read_part, content)], first.extra)
            else:
                value = cls(role, content, extra)
        if not (isinstance(value, cls) and value.role and isinstance(value.content, str)):
            raise TypeError(f"a message needs a role and a string as its content, not {value!r:.200}")
        return value

    def to_dict(self) -> dict[str, Any]:
        images = {"images": list(self.images)} if self.images else {}
        return {"role": self.role, "content": self.content, **images, **self.extra}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    @property
    def parts(self) -> list[str]:
        """Its texts and its `Image`s, in their order."""
        texts = self.content.split(IMAGE_PLACE) if self.images else [self.content]
        return list(filter(None, chain.from_iterable(zip_longest(texts, self.images))))

    @property
    def thought(self) -> str:
        """A reply's thinking, without its tags, whoever opened the block. Empty where there is none."""
        return self._parsed[0]

    @property
    def text(self) -> str:
        """All that a reply says outside its thinking, or `content` where there is none."""
        return self._parsed[1]

    @property
    def thinks_first(self) -> bool:
        """Whether the reply is one closed thinking block that is not empty, and then only text."""
        before, _, rest = tagged(self).partition(THINK)
        thought, closed, text = rest.partition(END_THINK)
        nothing_else = not before.strip() and THINK not in thought and text.strip() == self.text
        return bool(self.thought and closed and nothing_else and thought.strip() == self.thought)

    @property
    def _parsed(self) -> tuple[str, str]:
        return _thought_and_text(tagged(self)) if self.role == "assistant" else ("", self.content)


def _without_places(text: str) -> str:
    return text.replace(IMAGE_PLACE, "\ufffd")


def _thought_and_text(content: str) -> tuple[str, str]:
    """Split a reply. A lone closing tag also ends a thought: endpoints and 0.1.0 runs mark no opening."""
    thoughts: list[str] = []
    said: list[str] = []
    start = place = 0
    while found := _TAGS.search(content, place):
        place = found.end()
        if found[0] == END_THINK:
            thoughts.append(content[start : found.start()])
            start = place
        elif found[0] == THINK:
            said.append(content[start : found.start()])
            thoughts.append(content[place:].partition(END_THINK)[0])
            start = place = place + len(thoughts[-1]) + len(END_THINK)
    text = "\n".join(filter(None, map(str.strip, [*said, content[start:]])))
    return ("\n".join(thoughts).strip(), text) if thoughts else ("", content)


def tagged(message: Message) -> str:
    """The content with its thinking in <think> tags, also where the template opened it or the model has other marks."""
    return with_tags(message.content, bool(message.extra.get(IN_THOUGHT)))


def opens_thought(prompt: str) -> bool:
    """Whether a rendered prompt leaves the reply inside a thinking block."""
    return prompt.rstrip().endswith((THINK, GEMMA.opening.rstrip()))


def split_prefill(prompt: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """A prompt without its own prefill, and that prefill's text."""
    return (prompt[:-1], prompt[-1].content) if prompt and prompt[-1].extra.get(PREFILL) else (prompt, "")


def unmarked(message: Mapping[str, Any], *more: str) -> dict[str, Any]:
    """A message's dict without grpoctl's own marks and the keys `more`, for a template, an endpoint or a function."""
    return {key: value for key, value in message.items() if key not in (IN_THOUGHT, PREFILL, CALLS, QUOTED, *more)}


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
