"""The images of a file's rows. Wherever a row has them, they end up in `images`, and `<image>` marks their places."""

import functools
import unicodedata
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any

from ...core.errors import UsageError, unknown
from ...core.images import MAX_BYTES, NAME, URL, BadImage, Image, checked, file_bytes, from_data_url, names_in
from ...core.messages import Message
from ...core.parts import image_in, is_image_part
from ...core.settings import DataSettings
from .chats import is_chat, unpacked
from .columns import PLACE, Data, at, cell, root_of
from .rows import Row, read_rows

COLUMNS = ("images", "image")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
FETCH_SECONDS = 60
NOT_IMAGES = "If the column {} is not for the model, --set data.images=''"


def read_with_images(source: str, settings: DataSettings, guess: bool = False) -> list[Row]:
    """A file's rows with every image read and checked. With `guess`, a column counts only if it looks like images."""
    rows = read_rows(source)
    columns = image_columns(rows, source, settings.images, guess)
    if not (columns or any(images_of(row.data) or any(map(_has_parts, row.data.values())) for row in rows)):
        if settings.images is None and not guess:
            _remark_on_unshown(rows)
        return rows
    path = Path(source).expanduser().absolute()
    read = functools.partial(_row, columns, path if path.is_dir() else path.parent, settings.fetch_images)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(read, rows))


def image_columns(rows: Sequence[Row], source: str, given: str | None, guess: bool = False) -> list[str]:
    if given and all(cell(row.data, given) is None for row in rows):
        raise UsageError(f"data.images for {source}: {unknown('column', given, {k for r in rows for k in r.data})}")
    if given is not None:
        return [given] if given else []
    present = {key.lower() for row in rows for key in row.data}
    found = {name: [item for row in rows for item in _listed(cell(row.data, name))] for name in present & {*COLUMNS}}
    return [name for name in COLUMNS if found.get(name) and (not guess or any(map(_looks_like_one, found[name])))]


def images_of(data: Data) -> list[Image]:
    """Those that `read_with_images` found in a row."""
    return list(map(Image.of, names_in(data)))


def placed(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """Put the images where the messages say `<image>`, or else before the text of the first user's message."""
    if not images:
        return list(messages)
    places, left = sum(message.content.count(PLACE) for message in messages), iter(images)
    if places not in (0, len(images)):
        raise UsageError(f"the prompt has {places} places for {len(images)} images. Write {PLACE} once for each.")
    if any(message.role == "assistant" and PLACE in message.content for message in messages):
        raise UsageError("an assistant's message has an image, which no model writes. Move it to the user's.")
    first = next((message for message in messages if message.role == "user"), messages[0])

    def parts(message: Message) -> Iterator[str]:
        yield from images if message is first and not places else ()
        for number, text in enumerate(message.content.split(PLACE)):
            yield from [next(left), text] if number else [text]

    return [Message.from_parts(message.role, parts(message), message.extra) for message in messages]


def _remark_on_unshown(rows: Sequence[Row]) -> None:
    """Under another name, such as `image_path`, images would leave a run blind that looks healthy."""
    for column, value in rows[0].data.items() if rows else ():
        if column.lower() != "answer" and (items := _listed(value)) and all(map(_is_plainly_one, items)):
            remark = (
                f"The column {column} seems to hold images, which the model is not shown. "
                f"To show them, --set data.images={column}. {NOT_IMAGES.format(column)}"
            )
            if PLACE in str(rows[0].data):  # The prompt asks for one.
                raise UsageError(remark)
            warnings.warn(remark, stacklevel=1)


def _is_plainly_one(value: Any) -> bool:
    text = image_in(value) if isinstance(value, dict) else value
    return isinstance(text, str) and " " not in text and _looks_like_one(text)


def _row(columns: Sequence[str], folder: Path, fetch: bool, row: Row) -> Row:
    with at(row.source):
        data, found = dict(row.data), []
        column = next((name for name in columns if _listed(cell(data, name))), None)
        given = _listed(cell(data, column)) if column else []
        for key in [key for key, value in data.items() if _has_parts(value)]:
            data[key], sources = _without_parts(unpacked(data[key]), given)
            found.append(sources)
        others = [_listed(cell(row.data, name)) for name in columns if name != column]
        lists = [sources for sources in [*(found or [given]), *others] if sources]
        if any(sources != lists[0] for sources in lists):
            raise UsageError("two columns have different images. Keep them in one.")
        if not lists and any(PLACE in str(value) for value in data.values() if columns):
            raise UsageError(f"it has {PLACE} and no image. Fill in the column {columns[0]}, or drop the row.")
        images = [_image(source, folder, fetch, column) for source in (lists[0] if lists else [])]
    if own := root_of("images", data):
        value = data.pop(own)
        data |= {"original_images": value} if "images" not in map(str.lower, columns) and _listed(value) else {}
    if column and (own := root_of(column, data)) and own.lower() == column.lower():  # So no file's name is shown.
        data[own] = images if isinstance(unpacked(data[own]), list) else images[0]
    return Row(data | {"images": images}, row.source)


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value := unpacked(value), list) else [value]
    return [item for item in items if item not in (None, "")]


def _looks_like_one(source: Any) -> bool:
    return isinstance(source, dict) or str(source).lower().endswith(SUFFIXES) or str(source).startswith("data:image/")


def _has_parts(value: Any) -> bool:
    """Whether it is a chat with images in its messages."""
    if (isinstance(value, str) and "image" not in value) or not is_chat(value):
        return False
    messages = [item for item in _listed(value) if isinstance(item, dict) and "role" in item]
    return any(message.get("images") or any(map(is_image_part, _parts(message))) for message in messages)


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _without_parts(chat: list[Any], given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The chat with `<image>` for each image, and their sources. A part that names none takes the next of `given`."""
    left, sources, flat = list(given), [], []
    for message in chat:
        if not isinstance(message, dict):
            raise UsageError(f"a message is an object with a role and content, not {message!r:.80}.")
        parts = [{"type": "image", "image": source} for source in _listed(message.get("images"))] + _parts(message)
        for part in filter(is_image_part, parts):
            if not (image_in(part) or left):
                raise UsageError("a message has an image part with no image. Name its file there, or in `images`.")
            sources.append(image_in(part) or left.pop(0))
        content = [{"type": "text", "text": PLACE} if is_image_part(part) else part for part in parts]
        flat.append({key: value for key, value in message.items() if key != "images"} | {"content": content})
    if left and given != sources:
        raise UsageError(f"{len(left)} of its images have no image part in the messages. Give each a part.")
    return flat, sources


def _image(source: Any, folder: Path, fetch: bool, column: str | None) -> Image:
    if isinstance(source, dict):  # A data set's or verl's.
        source = image_in(source) or source
    try:
        return _read(source, folder, fetch)
    except BadImage as error:
        other = "" if _looks_like_one(source) or not column else f" {NOT_IMAGES.format(column)}"
        raise UsageError(f"the image {source!r:.100} {error}. Mend it, or drop the row.{other}") from None


def _read(source: Any, folder: Path, fetch: bool) -> Image:
    if isinstance(source, Image):
        return source
    if not isinstance(source, str):
        raise BadImage("is no path or URL")
    if source.startswith(("b'", 'b"')):  # Bytes that `read_rows` could not take for an image.
        raise BadImage("is damaged, too large, or in a format that is not read")
    if source.startswith("data:"):
        return checked(from_data_url(source))
    if source.lower().startswith(("http://", "https://")):
        if not fetch:
            raise UsageError(f"the image {source!r:.100} is a URL. To download such, --set data.fetch_images=true")
        return _fetched(source)
    if URL.match(source) and not source.startswith("file://"):
        raise BadImage("is at a kind of URL that is not read")
    try:
        path = _path(source.strip(), folder)
        status = path.stat()
    except (OSError, ValueError, RuntimeError) as error:
        if NAME.fullmatch(source):  # Rows that were given in memory name their images in the home.
            return checked(Image.of(source).read())
        raise BadImage(f"cannot be read from {folder}: {getattr(error, 'strerror', None) or error}") from error
    if not path.is_file():
        raise BadImage("is not a file")
    return _file(path, (status.st_mtime_ns, status.st_ctime_ns, status.st_size))


def _path(written: str, folder: Path) -> Path:
    """The file as it is written, or else as Windows, macOS or a `file:` URL spells the same name."""
    name = written.removeprefix("file://")
    plain = (name if name == written else urllib.parse.unquote(name)).replace("\\", "/")
    spellings = (name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    paths = [folder / Path(spelling).expanduser() for spelling in spellings]
    return next(filter(Path.exists, paths), paths[0])


@functools.cache
def _file(path: Path, version: tuple[int, ...]) -> Image:
    return checked(file_bytes(path), path)


@functools.cache
def _fetched(url: str) -> Image:
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
            data = response.read(MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise BadImage(f"could not be fetched: {error}") from error
    return checked(data)
