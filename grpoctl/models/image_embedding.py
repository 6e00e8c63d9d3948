"""An embedding layer that also takes images' ids, for which it gives the vision tower's features."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.images import by_key
from .base import vision_modules
from .vision import Vision, key_and_place

KEPT_BYTES = 2**31


class Features:
    """The features of the images that were used last, in the host's memory. Copies of a model share them."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def __deepcopy__(self, memo: object) -> "Features":
        return self

    def get(self, key: str) -> Tensor | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: str, features: Tensor) -> None:
        with self._lock:
            self._bytes += 0 if key in self._kept else features.nbytes
            self._kept[key] = features
            while self._bytes > KEPT_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes


class ImageEmbedding:
    """Stands in for the `forward` of the model's embedding layer. It keeps no `features` if the tower trains."""

    def __init__(self, model: Any, vision: Vision) -> None:
        self._model, self._layer, self._vision = model, model.get_input_embeddings(), vision
        parts = [model.get_submodule(name) for name in vision_modules(model)]
        own = [*model.base_model.parameters(recurse=False), *(p for part in parts for p in part.parameters(False))]
        self.features = None if any(weight.requires_grad for weight in own) else Features()

    def __call__(self, ids: Tensor) -> Tensor:
        embed: Callable[[Any, Tensor], Tensor] = type(self._layer).forward
        # The compiled step only decodes, and so meets no image.
        decoding = torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing())
        if decoding or not (is_image := ids < 0).any():
            return embed(self._layer, ids)
        embedded = embed(self._layer, ids.clamp(min=0))
        wanted = list(map(key_and_place, ids[is_image].tolist()))
        starts, tables, rows = {}, [], 0
        for key in dict.fromkeys(key for key, _ in wanted):
            tables.append(self._of(key).to(embedded))
            starts[key], rows = rows, rows + len(tables[-1])
        index = torch.tensor([starts[key] + place for key, place in wanted], device=ids.device)
        return embedded.masked_scatter(is_image[..., None], torch.cat(tables)[index])

    def _of(self, key: str) -> Tensor:
        if self.features is None:
            return self._encode(key)
        if (features := self.features.get(key)) is None:
            with torch.inference_mode(False), torch.no_grad():  # The update uses what sampling computed.
                self.features.put(key, features := self._encode(key).cpu())
        return features

    def _encode(self, key: str) -> Tensor:
        """One image's features [places, width]. It is encoded alone, so that they do not depend on the batch."""
        image, model = by_key(key), self._model
        pixels = {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in self._vision.pixels(image).items()
        }
        features = torch.cat(list(model.base_model.get_image_features(**pixels, return_dict=True).pooler_output))
        features = features.reshape(-1, features.shape[-1])
        places = sum(id_ < 0 for id_ in self._vision.expanded([self._vision.token_id], [image]))
        if len(features) != places:
            raise UsageError(
                f"The processor gives an image {places} tokens, but the model has features for {len(features)}. "
                "Check model.processor_kwargs."
            )
        return features


def embed_images(model: Any, vision: Vision) -> ImageEmbedding:
    """Let the model take images' ids. Call it once it is settled which weights train."""
    model.get_input_embeddings().forward = embedding = ImageEmbedding(model, vision)
    return embedding
