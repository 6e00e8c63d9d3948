"""The images of a report's transcripts, each once and small enough to embed."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...core.errors import UsageError
from ...core.images import Image
from ...reporting.page import Shown
from .report_groups import in_turn

AS_IT_IS = 30_000
"""The bytes of an image that is not worth shrinking."""
SIDE = 640


def held_images(runs: Sequence[Sequence[Shown]], room: int) -> dict[str, str]:
    """`data:` URLs by name, for each run's groups in turn, until `room` bytes are used. One may have gone."""
    held = {}
    for image in dict.fromkeys(in_turn(*map(_images, runs))):
        with suppress(UsageError):
            url = image.data_url if len(image.read()) <= AS_IT_IS else _shrunk(image)
            if (room := room - len(url)) < 0:
                break
            held[str(image)] = url
    return held


def _images(groups: Sequence[Shown]) -> Iterator[Image]:
    """Those of held-out tasks first."""
    for group in sorted(groups, key=lambda group: group["split"] == "train"):
        for messages in (group["prompt"], *(member["messages"] for member in group["members"])):
            yield from (image for message in messages for image in message["images"])


def _shrunk(image: Image) -> str:
    picture = image.open()
    picture.thumbnail((SIDE, SIDE))
    picture.save(saved := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"
