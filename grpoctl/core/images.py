"""Images, each known by the hash of its bytes."""

import base64
import hashlib
import io
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from .errors import UsageError
from .places import IMAGES, home_path

# Pillow reads many more, some by running other programs. These are the ones that a browser shows too.
FORMATS = {"PNG": "png", "JPEG": "jpg", "WEBP": "webp", "GIF": "gif", "BMP": "bmp"}
NAME = re.compile(rf"[0-9a-f]{{64}}\.(?:{'|'.join(FORMATS.values())})")
URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
MAX_BYTES, MAX_PIXELS = 32 * 2**20, 64_000_000
KEY_DIGITS = 12
# The types of model in which an image is nothing but a run of embeddings. Qwen's and GLM's images also have positions
# of their own, and Gemma's attend in both directions.
FAMILIES = ("idefics3", "smolvlm", "llava", "llava_next")

_known: "WeakValueDictionary[str, Image]" = WeakValueDictionary()  # By key.
_lock = threading.Lock()


class BadImage(ValueError):
    """The message goes on from a name for the image: "is damaged"."""


class Image(str):
    """An image, made by `Image.of`. As a string it is its name in the home, HASH.SUFFIX, which JSON keeps of it."""

    _source: Path | bytes | None = None

    @classmethod
    def of(cls, source: Any) -> "Image":
        """Take a PIL image, a file's path, its bytes, a `data:` URL, or the name of an image in the home."""
        if isinstance(source, Image):
            return source
        if isinstance(source, str) and NAME.fullmatch(source) and not Path(source).exists():
            return _named(source)
        try:
            return checked(_bytes_of(source))
        except BadImage as error:
            raise BadImage(f"the image {source!r:.80} {error}") from None

    @property
    def key(self) -> str:
        """As much of the name as a token id has room for."""
        return self[:KEY_DIGITS]

    @cached_property
    def size(self) -> tuple[int, int]:
        width, height = self.open().size
        return width, height

    @property
    def path(self) -> Path:
        """A file with these bytes: the one in the home, or else the one that they were read from."""
        stored = home_path() / IMAGES / self
        return self._source if isinstance(self._source, Path) and not stored.exists() else self.store()

    @property
    def data_url(self) -> str:
        kind = self.rpartition(".")[2].replace("jpg", "jpeg")
        return f"data:image/{kind};base64,{base64.b64encode(self.read()).decode()}"

    def open(self) -> Any:
        """As a model sees it: a PIL image in RGB, turned upright, and on white where it is transparent."""
        import PIL.Image
        import PIL.ImageOps

        with _decoding(self.read()) as picture:
            upright = PIL.ImageOps.exif_transpose(picture)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = PIL.Image.new("RGBA", upright.size, "white")
            return PIL.Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")

    def read(self) -> bytes:
        if data := self._from(self._source) or self._from(home_path() / IMAGES / self):
            return data
        place = self._source or home_path() / IMAGES / self
        raise UsageError(f"The image {place!s} is gone, or has changed since it was read. Put it back as it was.")

    def store(self, home: Path | None = None) -> Path:
        """Give its file in the home, which is written unless it is there and whole."""
        if not self._from(file := (home or home_path()) / IMAGES / self):
            data, partial = self.read(), file.with_name(f".{self}.{uuid.uuid4().hex}.partial")
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(file)
        return file

    def _from(self, source: Path | bytes | None) -> bytes | None:
        if not isinstance(source, Path):
            return source
        with suppress(OSError):
            if self.startswith(hashlib.sha256(data := source.read_bytes()).hexdigest()):
                return data
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (str(self), self.read())  # The other process may be on another machine.

    def __deepcopy__(self, memo: object) -> "Image":
        return self


def by_key(key: str) -> Image:
    """An image that this process holds, or that is in the home."""
    if image := _known.get(key):
        return image
    if file := next((home_path() / IMAGES).glob(f"{key}*"), None):
        return _named(file.name)
    raise UsageError(f"The image {key}* is missing from {home_path() / IMAGES}. Put it back, or start a new run.")


def checked(data: bytes, file: Path | None = None) -> Image:
    """The image that these bytes are, if they decode whole. Those of a `file` are not kept in memory."""
    if len(data) > MAX_BYTES:
        raise BadImage(f"is larger than {MAX_BYTES // 2**20} MiB")
    with _decoding(data) as picture:
        kind, (width, height) = picture.format.replace("MPO", "JPEG"), picture.size  # As many cameras' JPEGs are.
        name = f"{hashlib.sha256(data).hexdigest()}.{FORMATS[kind]}"
        if name != _known.get(name[:KEY_DIGITS]):
            if width * height > MAX_PIXELS:
                raise BadImage(f"has {width} x {height} pixels, and the limit is {MAX_PIXELS // 10**6} million")
            if kind != "JPEG" and getattr(picture, "is_animated", False):
                raise BadImage("is animated, and the model would see only its first frame")
            if picture.mode.startswith("I"):
                raise BadImage("has 16 bits of grey, which would be cut off at 8")
            picture.load()
    return _named(name, file or data)


def file_bytes(path: Path) -> bytes:
    """Enough of a file to tell whether it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


def from_data_url(url: str) -> bytes:
    head, _, encoded = url.partition(",")
    if head.lower().startswith("data:") and head.lower().endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode("".join(encoded.split()), validate=True)
    raise BadImage("is not of the form data:image/png;base64,DATA")


def is_pil(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def with_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A task's columns or a message's dict, with files that a user's code can open in place of images' names."""

    def opened(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(opened, value))
        return files.get(value, value) if isinstance(value, str) else value

    images = [_named(name) for name in names_in(fields)]
    files: dict[str, str] = {i: str(i.path) for i in images if i._source or (home_path() / IMAGES / i).exists()}
    return {key: opened(value) if files else value for key, value in fields.items()}


def names_in(fields: Mapping[str, Any]) -> list[str]:
    """The names in `images` of a task's columns or a message's dict. None where that holds something else."""
    listed = fields.get("images")
    named = isinstance(listed, list) and all(isinstance(item, str) and NAME.fullmatch(item) for item in listed)
    return fields["images"] if named else []


def decoded(ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    """Token ids as text. An image's ids are negative, and are only counted."""
    runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda id_: id_ < 0))
    return "".join(f"[{len(run)} image tokens]" if is_image else decode(run) for is_image, run in runs)


def _named(name: str, source: Path | bytes | None = None) -> Image:
    """The one object for this name, so that whoever has only the name or the key still finds the bytes."""
    with _lock:
        image = _known.setdefault(name[:KEY_DIGITS], Image(name))
    if image != name:
        raise UsageError(f"The hashes of the images {image} and {name} begin alike. Save one of them again.")
    if source and not image._from(image._source):
        image._source = source
    return image


def _bytes_of(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if is_pil(source):
        picture = source.convert("RGB") if source.mode in ("CMYK", "YCbCr", "HSV") else source
        try:
            picture.save(saved := io.BytesIO(), "PNG", exif=source.getexif())
        except OSError as error:
            raise BadImage(f"cannot be saved: {error}") from error
        return saved.getvalue()
    if isinstance(source, str) and source.startswith("data:"):
        return from_data_url(source)
    if isinstance(source, str) and URL.match(source):
        raise BadImage("is a URL, which is not fetched. Give its bytes")
    if isinstance(source, str | os.PathLike):
        return file_bytes(Path(source))  # Now, since an environment may write each of its images to the same file.
    raise BadImage("is no PIL image, path, bytes or data: URL")


@contextmanager
def _decoding(data: bytes) -> Iterator[Any]:
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(data), formats=list(FORMATS)) as picture:
            yield picture
    except BadImage:
        raise
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"has more than {MAX_PIXELS // 10**6} million pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"is damaged ({error})") from error
