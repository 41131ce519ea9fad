"""Images for the simulation. A feature is a number that names its crop and its place there."""

from aioinfer.multimodal.crops import Crop, MediaSpan

MAX_CROP_TOKENS = 4
_FIRST_FEATURE = 16  # above every token
NAN_FEATURE = _FIRST_FEATURE  # the first of crop 0


def add_images(prompt, rng, limits):
    """Put up to two images in the prompt, at few enough places that prompts share some."""
    # Whole images, as Gemma has, need a step that holds them and no cut for a snapshot.
    is_whole = (
        limits.max_num_batched_tokens - limits.max_num_seqs >= MAX_CROP_TOKENS
        and not limits.groups[-1].recurrent
        and limits.block_size != 2
    )
    spans = []
    for start in 2, 8:
        [number] = rng.choices(range(5), [1, 4, 4, 4, 4])
        size = [2, 2, 2, 3, MAX_CROP_TOKENS][number]
        if rng.random() < 0.4 and start + size < len(prompt):
            pixels, flops = bytes([number]) * 4 * (number + 1), 100 * 3**number
            crop = Crop(pixels, b"%d" % number, (1, size), is_whole, flops)
            prompt[start : start + size] = [0] * size  # as text can be too
            spans.append(MediaSpan(start, start + size, crop, 0))
    return tuple(spans)


def _feature(pixels, index):
    assert pixels == pixels[:1] * 4 * (pixels[0] + 1), "pieces are missing or mixed"
    return _FIRST_FEATURE + pixels[0] * MAX_CROP_TOKENS + index


def features_of(spans):
    """By position."""
    return {
        position: _feature(span.crop.inputs, position - span.start)
        for span in spans
        for position in range(span.start, span.end)
    }


class SimulatedTower:
    def __init__(self):
        self._pixels = {}
        self._encoded = {}

    def run(self, work, arena, chunks):
        """Check that the step places the very features that each row's chunk should have."""
        for crop in work.freed:
            self._encoded.pop(crop, None)
            del self._pixels[crop]
        for piece in work.pixels:
            earlier = b"" if piece.is_first else self._pixels[piece.crop]
            self._pixels[piece.crop] = earlier + arena[piece.prompt]
        for each in work.slices:
            assert each.crop in self._pixels and each.crop not in self._encoded
            if each.flops is None:
                self._encoded[each.crop] = self._pixels[each.crop]
        placed = {
            (each.row, each.offset + n): _feature(self._encoded[each.crop], each.first + n)
            for each in work.placements
            for n in range(each.count)
        }
        assert placed == {
            (row, offset): value
            for row, chunk in chunks.items()
            for offset, value in enumerate(chunk)
            if value >= _FIRST_FEATURE
        }
