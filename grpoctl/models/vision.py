"""Images as token ids.

Where a processor repeats one placeholder, each position here gets a negative id that names its image and its place in
it. So two contexts are equal exactly if their ids are, and prefix trees, samplers and stored episodes need no more.
"""

import threading
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import transformers

from ..core.errors import UsageError, unknown
from ..core.images import FAMILIES, KEY_DIGITS, Image

PLACES: int = 2 ** (63 - 4 * KEY_DIGITS)
LARGE = (2048, 2048)


def image_id(image: Image, place: int) -> int:
    return -1 - (int(image.key, 16) * PLACES + place)


def key_and_place(id_: int) -> tuple[str, int]:
    key, place = divmod(-1 - id_, PLACES)
    return f"{key:0{KEY_DIGITS}x}", place


class Vision:
    """A model's processor. Safe to use from several threads."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.token: str = processor.image_token
        self.token_id: int = processor.tokenizer.convert_tokens_to_ids(self.token)
        self._lock = threading.Lock()
        self._layouts: dict[tuple[int, int], list[int]] = {}

    def __deepcopy__(self, memo: object) -> "Vision":
        return self

    @property
    def most_tokens(self) -> int:
        """Those of a large square image, which no other exceeds by much."""
        return len(self._layout(LARGE))

    def agrees_with(self, other: "Vision") -> bool:
        """Whether both give images the same ids, as far as a few shapes show."""
        return all(self._layout(size) == other._layout(size) for size in (LARGE, (640, 200), (100, 300)))

    def expanded(self, ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """`ids` with each image's own in place of the one token that the template wrote for it."""
        left, result = list(images), []
        for id_ in ids:
            result += self._ids(left.pop(0)) if left and id_ == self.token_id else [id_]
        return result

    def pixels(self, image: Image) -> dict[str, Any]:
        """What the vision tower takes."""
        inputs = self._processed(image.open())
        return {name: inputs[name] for name in inputs if name.startswith("pixel_") or name == "image_sizes"}

    def _ids(self, image: Image) -> list[int]:
        layout, places = self._layout(image.size), count()
        if len(layout) > PLACES:
            raise UsageError(f"An image takes over {PLACES} tokens. Make it smaller, or set model.processor_kwargs.")
        return [image_id(image, next(places)) if id_ == self.token_id else id_ for id_ in layout]

    def _layout(self, size: tuple[int, int]) -> list[int]:
        """An image's placeholders, and the tokens between its tiles. They depend only on its size."""
        import PIL.Image

        if size not in self._layouts:
            self._layouts[size] = self._processed(PIL.Image.new("RGB", size))["input_ids"][0].tolist()
        return self._layouts[size]

    def _processed(self, picture: Any) -> Any:
        try:
            with self._lock:
                return self.processor(
                    text=[self.token], images=[[picture]], add_special_tokens=False, return_tensors="pt"
                )
        except Exception as error:  # Each family's processor has limits of its own.
            raise UsageError(
                f"The model's processor fails on an image of {picture.width} x {picture.height} pixels: {error}. "
                "Resize the image, or check model.processor_kwargs."
            ) from error


def open_vision(name: str, config: Any, source: Mapping[str, Any], options: Mapping[str, Any]) -> Vision | str:
    """The model's processor, changed by `options`, or why the model cannot be shown images."""
    if config.model_type not in FAMILIES:
        if options:
            raise UsageError(f"{name} is not shown images, so model.processor_kwargs has no effect. Leave it out.")
        multimodal = getattr(config, "vision_config", None) is not None
        why = f"grpoctl cannot show images to {config.model_type} models" if multimodal else f"{name} reads only text"
        return f"{why}. Give --model one of the types {', '.join(FAMILIES)}."
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, **source, **options)
        known = {*processor.to_dict(), *vars(processor.image_processor), *processor.image_processor.to_dict()}
    except (OSError, ValueError, TypeError, ImportError, AttributeError) as error:
        return f"the processor of {name} does not load: {' '.join(str(error).split()):.300}"
    for option in options.keys() - known:
        raise UsageError(f"model.processor_kwargs: {unknown('option', option, known)}")
    return Vision(processor)
