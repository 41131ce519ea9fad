"""Applies `mm_processor_kwargs`, from the flag or from a request, to transformers' processor.

The processor itself ignores a key that it does not know, and accepts values whose pixels the vision
encoder would fail on. Only the settings that a family lists may therefore change.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from aioinfer.models.vision import Vision

# Videos and audio are refused, and the rest choose how transformers computes or batches.
_NO_EFFECT = {
    "audio_kwargs", "videos_kwargs", "do_sample_frames", "fps", "max_frames", "min_frames",
    "num_frames", "use_audio_in_video", "device", "disable_grouping", "do_pad", "return_tensors",
    "use_fast",
}  # fmt: skip


def with_settings(vision: "Vision", processor: Any, settings: Mapping[str, Any]) -> Any:
    """Return a new processor. A ValueError's message is written to follow the flag's name."""
    stated = {key: x for key, x in processor.to_dict().items() if key not in vision.ALIASES}
    current = dict.fromkeys(processor.valid_kwargs.__annotations__) | dict(_flatten(stated))
    for key, value in _flatten(settings):
        name = vision.ALIASES.get(key, key)
        if name in current and (value is None or (value or None) == (current[name] or None)):
            continue
        if name not in vision.settings:
            known = ", ".join(sorted({*vision.settings, *vision.ALIASES}))
            problem = "cannot change" if name in current else "has no key"
            raise ValueError(f"{problem} {key[:60]!r} for this model. Its keys are {known}")
        try:
            checked = msgspec.convert(value, vision.settings[name])
        except msgspec.ValidationError as error:
            raise ValueError(f"has a wrong {key!r}: {error}") from None
        outer, _, inner = name.partition(".")
        stated[outer] = {**stated[outer], inner: checked} if inner else checked
    return type(processor).from_dict(stated)


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Name a nested key `outer.inner`, so that it can change without its siblings."""
    scoped = settings.get("images_kwargs")  # transformers' way to leave videos as they are
    if isinstance(scoped, dict):
        settings = {key: x for key, x in settings.items() if key != "images_kwargs"} | scoped
    for key, value in settings.items():
        if key in _NO_EFFECT:
            continue
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value
