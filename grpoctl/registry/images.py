"""The home's images: one file for each, whichever runs show it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.episode import Episode
from ..core.images import NAME, Image, names_in
from ..core.messages import Message
from ..core.places import IMAGES
from .home import Home

OURS = re.compile(rf"{NAME.pattern}|\.{NAME.pattern}\.\w+\.partial")


def store_images(home: Home, episodes: Iterable[Episode]) -> None:
    """Store those of episodes and their tasks. This comes first, so that no episode is ever without its images."""
    images = set()
    for episode in episodes:
        images |= {name for name in names_in(episode.task.data) if isinstance(name, Image)}
        images |= {image for message in episode.messages for image in message.images}
    for image in images:
        image.store(home.path)


def stored_message(fields: dict[str, Any]) -> Message:
    """To release 0.1.0, `images` was a key like any other."""
    if "images" in fields and not names_in(fields):
        fields["original_images"] = fields.pop("images")
    return Message.of(fields)


def unused_images(home: Home) -> list[Path]:
    """Files that no episode, task or stored row names. Ask only while no run is live: images are stored first."""
    if not (files := sorted(path for path in (home.path / IMAGES).glob("*") if OURS.fullmatch(path.name))):
        return []
    used = {name for path in home.rows.glob("*.jsonl") for name in NAME.findall(path.read_text(errors="replace"))}
    for table, column in (("episode_records", "messages"), ("task_records", "data")):
        for (text,) in home.db.execute(f"""SELECT {column} FROM {table} WHERE instr({column}, '"images":')"""):
            used.update(NAME.findall(text))
    return [path for path in files if path.name not in used]
