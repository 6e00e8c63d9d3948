"""Getting messages' images through a chat template and into a context's ids, or saying why they cannot be shown."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.episode import Episode
from ..core.errors import UsageError
from ..core.images import Image, names_in
from ..core.messages import Message
from ..core.progress import log

if TYPE_CHECKING:
    from ..models.vision import Vision

IMAGE = "\ufdd2"  # A noncharacter, which holds an image's place while messages are joined and rewritten.
NOT_SHOWN = "[image content, not shown]"
SERVED = "a server is sent only token ids, and so no image. Use --sampler local."


@dataclass(frozen=True)
class Sight:
    """`vision` is the model's processor, or why it has none. An `obstacle` keeps images from a model that has one."""

    vision: "Vision | str" = "the model reads only text."
    obstacle: str | None = None

    def marked(self, message: Message) -> Message:
        """A message of text alone, with `IMAGE` for each image. A model that cannot see may still use any tool."""
        if not message.images and IMAGE not in message.content:
            return message
        mark = IMAGE
        if message.images and message.role == "tool" and isinstance(self.vision, str):
            log.warning(f"The policy gets a note in place of a tool's image: {self.vision}")
            mark = NOT_SHOWN
        elif message.images and (why := self.vision if isinstance(self.vision, str) else self.obstacle):
            raise UsageError(f"A message has an image, but {why}")
        text = "".join(mark if isinstance(part, Image) else part.replace(IMAGE, "\ufffd") for part in message.parts)
        return Message(message.role, text, message.extra)

    def check(self, rendered: str, messages: Sequence[Message]) -> None:
        """Refuse a template that has not written one placeholder for each image."""
        if isinstance(self.vision, str) or not (images := _images(messages)):
            return
        if (shown := rendered.count(self.vision.token)) != len(images):
            raise UsageError(
                f"The chat template shows {shown} of the {len(images)} images, each as {self.vision.token}. "
                "Put them in the user's messages, or give another template with --chat-template FILE."
            )

    def expanded(self, ids: list[int], messages: Sequence[Message]) -> list[int]:
        """The ids of the rendered messages, with the images' own in place of the placeholders."""
        if isinstance(self.vision, str) or not (images := _images(messages)):
            return ids
        return self.vision.expanded(ids, images)

    def most_tokens(self, messages: Sequence[Message]) -> int:
        """About the most that the images can take, found without opening them."""
        if isinstance(self.vision, str) or not (images := _images(messages)):
            return 0
        return len(images) * self.vision.most_tokens


def takes_only_parts(tokenizer: Any) -> bool:
    """Whether the template shows a text part, but drops content that is a string."""

    def shows(content: object) -> bool:
        with suppress(Exception):  # A template is a program, and can raise anything.
            return IMAGE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return False

    return not shows(IMAGE) and shows([{"type": "text", "text": IMAGE}])


def remark_on_unshown(episode: Episode) -> None:
    """Warn where an environment or an agent has left out all of a task's images."""
    if episode.messages and names_in(episode.task.data) and not _images(episode.messages):
        log.warning(
            "A task has images, and its episode showed the policy none. An agent sends them as image parts, "
            "and an environment as a Message's `images`, as grpoctl.prompt_of(task) does."
        )


def in_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """A marked message as templates take one with images. With `always`, one without images too gets parts."""
    if not (always or IMAGE in message["content"]):
        return message
    parts: list[dict[str, str]] = []
    for number, text in enumerate(message["content"].split(IMAGE)):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _images(messages: Sequence[Message]) -> list[Image]:
    return [image for message in messages for image in message.images]
