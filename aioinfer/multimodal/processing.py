"""Decodes, resizes and tiles images off the event loop, and caches the results."""

from collections import OrderedDict
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from aioinfer.base.fairness import CLIENT
from aioinfer.loader.image_settings import with_settings
from aioinfer.multimodal.crops import Crop
from aioinfer.multimodal.decoding import decode, decoding_cost
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS

if TYPE_CHECKING:
    from aioinfer.layers.vision_encoder import VisionSpec
    from aioinfer.models.vision import Cut, Vision

MAX_CACHED_BYTES = 256 << 20


class ProcessedImage(NamedTuple):
    text: str
    """The text, with the image's tokens in it, that replaces the placeholder in the prompt."""
    crops: list[Crop]
    """Equal crops, such as the tiles of a blank page, share one object."""

    @property
    def nbytes(self) -> int:
        sizes = {crop.digest: len(crop.inputs) for crop in self.crops}
        return len(self.text) + sum(sizes.values())


class Recipe:
    """A transformers image processor with fixed settings. Its methods may run on any thread."""

    def __init__(self, vision: "Vision", spec: "VisionSpec", processor: Any) -> None:
        self.vision = vision
        self.digest = sha256(processor.to_json_string().encode()).digest()
        """A hash of the processor's settings."""
        self._spec = spec
        self._processor = processor
        ones = np.ones(3, np.float32)
        scale = processor.rescale_factor if processor.do_rescale else 1
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        self._scale = (ones * scale / std).astype(np.float32)
        self._shift = (-ones * mean / std).astype(np.float32)

    def with_settings(self, settings: dict[str, Any]) -> "Recipe":
        """Return a copy with a request's `mm_processor_kwargs`. Raises ValueError for bad ones."""
        processor = with_settings(self.vision, self._processor, settings)
        return Recipe(self.vision, self._spec, processor)

    def apply(self, data: bytes, scope: str) -> ProcessedImage:
        """Turn an image file into crops, whose digests include the client's cache `scope`.

        Pixels stay in uint8 so that they are cheap to send. The ranks rescale and normalize them.
        """
        process = partial(self._processor, [decode(data)], do_rescale=False, do_normalize=False)
        try:
            text, cuts = self.vision.expand(process)
        except ValueError as error:  # for example, an extreme aspect ratio
            raise MediaError(f"does not suit this model ({str(error)[:200]})") from None
        distinct: dict[bytes, Crop] = {}
        crops = (self._crop(cut, scope) for cut in cuts)
        return ProcessedImage(text, [distinct.setdefault(crop.digest, crop) for crop in crops])

    def _crop(self, cut: "Cut", scope: str) -> Crop:
        if not 0 < cut.rows * cut.columns <= ENCODER_CACHE_TOKENS:
            raise MediaError(f"would take no tokens, or more than {ENCODER_CACHE_TOKENS:,}")
        arrays = {name: np.ascontiguousarray(value) for name, value in cut.inputs.items()}
        pixels = arrays["pixel_values"] = arrays["pixel_values"].astype(np.uint8)
        arrays["scale"] = self.vision.by_channel(self._scale, pixels)
        arrays["shift"] = self.vision.by_channel(self._shift, pixels)
        # The shared arena stores whole 32-bit words.
        arrays["padding"] = np.zeros(-pixels.size % 4, np.uint8)
        inputs = save(arrays)
        return Crop(
            inputs=inputs,
            digest=sha256(sha256(inputs).digest() + scope.encode()).digest(),
            grid=(cut.rows, cut.columns),
            is_whole=self.vision.whole_images,
            flops=self._spec.flops(self.vision.patches(cut)),
        )


class ProcessorCache:
    """An LRU cache of processed images, since an agent resends all its screenshots every turn."""

    def __init__(self, threads: MediaThreads) -> None:
        self._threads = threads
        self._cache: OrderedDict[tuple[str, bytes, bytes], ProcessedImage] = OrderedDict()
        self._cached_bytes = 0

    async def process(self, data: bytes, recipe: Recipe, min_cost: int = 0) -> ProcessedImage:
        """Process an image file on a thread. `min_cost` can send a small image to a slower lane."""
        scope = CLIENT.get().cache_scope
        digest, cost = await self._threads.run(len(data), _inspect, data)
        key = scope, recipe.digest, digest
        if (processed := self._cache.get(key)) is None:
            processed = await self._threads.run(max(cost, min_cost), recipe.apply, data, scope)
        if key not in self._cache:
            self._cache[key] = processed
            self._cached_bytes += processed.nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > MAX_CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return processed


def _inspect(data: bytes) -> tuple[bytes, int]:
    return sha256(data).digest(), decoding_cost(data)
