"""Decodes, resizes and cuts images on threads of their own, and remembers the latest."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from aioinfer.messages import ENCODER_CACHE_TOKENS
from aioinfer.multimodal.crops import Crop
from aioinfer.multimodal.decoding import decode
from aioinfer.multimodal.sources import ImageError

if TYPE_CHECKING:
    from aioinfer.models.vision import Cut, Vision

CACHED_BYTES = 256 << 20


class Processed(NamedTuple):
    text: str
    """What takes the placeholder's place."""
    crops: list[Crop]

    @property
    def nbytes(self) -> int:
        return len(self.text) + sum(len(crop.inputs) for crop in self.crops)


class ImageProcessor:
    """An agent sends all of its screenshots again in every turn."""

    def __init__(self, vision: "Vision", processor: Any) -> None:
        """`processor` is transformers'."""
        self.vision = vision
        self._processor = processor
        ones, scale = (
            np.ones(3, np.float32),
            processor.rescale_factor if processor.do_rescale else 1,
        )
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        self._scale = (ones * scale / std).astype(np.float32)
        self._shift = (-ones * mean / std).astype(np.float32)
        self._threads = ThreadPoolExecutor(2, "images")
        self._cache: OrderedDict[bytes, Processed] = OrderedDict()
        self._cached_bytes = 0

    async def process(self, data: bytes) -> Processed:
        key = await asyncio.to_thread(lambda: sha256(data).digest())
        if (processed := self._cache.get(key)) is None:
            run = asyncio.get_running_loop().run_in_executor
            processed = await run(self._threads, self._process, data)
        if key not in self._cache:
            self._cache[key] = processed
            self._cached_bytes += processed.nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return processed

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _process(self, data: bytes) -> Processed:
        """The ranks scale the values, so that they travel as bytes."""
        process = partial(self._processor, [decode(data)], do_rescale=False, do_normalize=False)
        try:
            text, cuts = self.vision.expand(process)
        except ValueError as error:  # such as of an aspect ratio
            raise ImageError(f"does not suit this model ({str(error)[:200]})") from None
        return Processed(text, [*map(self._crop, cuts)])

    def _crop(self, cut: "Cut") -> Crop:
        if not 0 < cut.rows * cut.columns <= ENCODER_CACHE_TOKENS:
            raise ImageError(f"would take no tokens, or more than {ENCODER_CACHE_TOKENS:,}")
        arrays = {name: np.ascontiguousarray(value) for name, value in cut.inputs.items()}
        pixels = arrays["pixel_values"] = arrays["pixel_values"].astype(np.uint8)
        arrays["scale"] = self.vision.by_channel(self._scale, pixels)
        arrays["shift"] = self.vision.by_channel(self._shift, pixels)
        arrays["padding"] = np.zeros(-pixels.size % 4, np.uint8)  # to the arena's words
        inputs = save(arrays)
        grid = cut.rows, cut.columns
        return Crop(inputs, sha256(inputs).digest(), grid, self.vision.whole_images)
