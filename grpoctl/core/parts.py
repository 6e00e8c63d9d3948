"""A message's content as a list of parts, in the spellings of transformers, OpenAI and Anthropic."""

from collections.abc import Iterable, Mapping
from typing import Any

from .images import Image

IMAGE_TYPES = ("image", "image_url", "input_image")
TEXT_TYPES = ("text", "input_text")


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def image_in(part: Mapping[str, Any]) -> Any:
    """Where a part, or a data set's cell, has its image. None for a part that only marks the place."""
    if isinstance(data := part.get("base64") or part.get("data"), str):
        return data if data.startswith("data:") else f"data:image;base64,{data}"
    sources = (part.get(key) for key in ("bytes", "image", "image_url", "source", "url", "path"))
    source = next((source for source in sources if source is not None and source != ""), None)
    return image_in(source) if isinstance(source, Mapping) else source


def read_part(part: object) -> str:
    """A part's text, or its `Image`."""
    if isinstance(part, Mapping) and is_image_part(part):
        return Image.of(image_in(part))
    if isinstance(part, Mapping) and part.get("type") in TEXT_TYPES and isinstance(text := part.get("text"), str):
        return text
    raise TypeError(f"a part of a message is text or an image, not {part!r:.100}")


def for_openai(parts: Iterable[str]) -> list[dict[str, Any]]:
    return [
        {"type": "image_url", "image_url": {"url": part.data_url}}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for part in parts
    ]
