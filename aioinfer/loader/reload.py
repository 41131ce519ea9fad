"""Loads other weights into a rank's model in place, from files or from memory.

The source is a whole checkpoint for the same config, and each rank takes its own slices. Every rank
checks the source against the whole model, so all refuse a missing or misshapen tensor alike. The
caller keeps steps away meanwhile, and afterwards drops what the old weights left in the KV cache.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase

from torch import Tensor

from aioinfer.checkpoint.leftovers import CALIBRATION, HARMLESS_IF_ZERO, LEFTOVERS
from aioinfer.checkpoint.tensors import DRAFTER, TensorSpec, without_prefix
from aioinfer.errors import ConfigError
from aioinfer.layers.builder import SCALED_CACHE_DTYPE
from aioinfer.layers.weights import Source, Weights, dtype_name
from aioinfer.loader.expert_layouts import expert_layout
from aioinfer.machine.device import Device
from aioinfer.models.network import Network
from aioinfer.models.registry import FAMILIES, manifest_of
from aioinfer.models.transformers_backend import TransformersModel
from aioinfer.quantization import UNUSED_TENSORS, as_first_expert

OnRead = Callable[[int], object]
"""A callback that gets the number of values after each read, so that a long load shows progress."""

_KV_SCALE = re.compile(r".*\.(k|v|kv)_scale")
_TIED_SAMPLES = 1 << 16


def check_weights(
    model: Network, source: Source, device: Device, on_read: OnRead = lambda _: None
) -> None:
    """Raise unless `load_weights` will take the source. The model is not changed."""
    with _readers(model, source, device, on_read) as readers:
        for network, reader in readers:
            network.parameters.check(reader)


def load_weights(
    model: Network, source: Source | None, device: Device, on_read: OnRead = lambda _: None
) -> None:
    """Load a source that has passed `check_weights`, or else random weights.

    A drafter with a checkpoint of its own is left as it is, unless the source has its tensors.
    """
    with _readers(model, source, device, on_read) as readers:
        for network, reader in readers:
            network.parameters.load(reader)


@contextmanager
def _readers(
    model: Network, source: Source | None, device: Device, on_read: OnRead
) -> Iterator[list[tuple[Network, Weights]]]:
    device.synchronize()  # a trainer may still be writing its tensors, on a stream of its own
    try:
        with closing(Weights(source, device, model.matrix_dtype, on_read)) as weights:
            if source is None:
                yield [(network, weights) for network in (model, model.drafter) if network]
                return
            own = {name: each for name, each in source.items() if not name.startswith(DRAFTER)}
            readers = [(model, weights.over(own))]
            if model.drafter is not None and len(own) < len(source):
                readers.append((model.drafter, weights.within(DRAFTER)))
            yield [(network, _admitted(network, reader)) for network, reader in readers]
    finally:
        device.synchronize()


def _admitted(model: Network, weights: Weights) -> Weights:
    """Refuse a source that does not fit, or return a reader of the tensors that the model reads."""
    assert weights.source is not None
    check = _SourceCheck(model, weights.source)
    source = {}
    for stored_name, stored in weights.source.items():
        if name := check.admit(stored_name, weights.peek(stored_name)):
            source[name] = stored
        weights.on_read(0)
    check.finish()
    weights = weights.over(source)
    weights.moved_experts = check.moved_experts
    return weights


class _SourceCheck:
    """Checks a source's tensors, one at a time, against those that the model was built from."""

    def __init__(self, model: Network, stored: Collection[str]) -> None:
        self._model = model
        spec = model.spec
        self._expected = model.parameters.sources
        self._ignored = (*LEFTOVERS, *FAMILIES[spec.model_type].unread(spec))
        if spec.quantization:
            self._ignored += (*UNUSED_TENSORS, *CALIBRATION)
        if isinstance(model, TransformersModel):
            self._tied_names = model.stored_layout.tied_names
        else:
            self._tied_names = model.tied_names
            self._expected |= self._read_by_a_start(model.stored_names)
        layout = expert_layout(model, self._expected, stored)
        self._expected, self.moved_experts, self._renamed = layout
        self._admitted: set[str] = set()
        self._skipped: set[str] = set()
        self._tied_samples: dict[str, Tensor] = {}

    def admit(self, stored_name: str, tensor: Tensor) -> str | None:
        """Return the name that the model reads a tensor under, or None if it has no use for it."""
        name = self._tied_names.get(stored_name) or self._renamed.get(stored_name, stored_name)
        if (expected := self._spec_of(name)) is None:
            self._skip(name, tensor)
            return None
        if (dtype := dtype_name(tensor.dtype)) not in expected.dtypes:
            raise ConfigError(f"{stored_name} is {dtype}, not {' or '.join(expected.dtypes)}.")
        if tensor.shape not in expected.shapes:
            raise ConfigError(
                f"{stored_name} has the shape {list(tensor.shape)}, and the model's has "
                f"{list(expected.shapes[0])}."
            )
        if name in self._tied_names.values() and self._is_tied_copy(name, tensor):
            return None
        self._admitted.add(name)
        return name

    def finish(self) -> None:
        """Refuse missing tensors, and skipped ones that a fresh start would have read."""
        if missing := [name for name in self._expected if name not in self._admitted]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise ConfigError(f"The new weights lack {', '.join(missing[:3])}{more}.")
        if self._model.spec.via_transformers or not self._skipped:
            return
        stored = self._admitted | self._skipped
        if wanted := sorted(self._skipped & self._read_by_a_start(stored).keys()):
            raise ConfigError(
                f"The new weights hold {wanted[0]}, and the model was started from a checkpoint "
                "without it."
            )

    def _spec_of(self, name: str) -> TensorSpec | None:
        """With made-up weights, another stage's first expert stands for all of its experts."""
        if name not in self._expected and self._model.stored_names is None:
            return self._expected.get(as_first_expert(name))
        return self._expected.get(name)

    def _skip(self, name: str, tensor: Tensor) -> None:
        model = self._model
        is_leftover = any(fnmatchcase(without_prefix(name), each) for each in self._ignored)
        was_left_unread = name in (model.stored_names or ())
        may_be_zero = model.spec.quantization and name.endswith(HARMLESS_IF_ZERO)
        if not (is_leftover or was_left_unread or (may_be_zero and not tensor.any())):
            raise ConfigError(f"The new weights hold {name!r}, which no layer of this model reads.")
        self._skipped.add(name)

    def _is_tied_copy(self, name: str, tensor: Tensor) -> bool:
        """Whether a tied tensor has come before. Samples show if its two copies differ."""
        sample = tensor.flatten()[:: tensor.numel() // _TIED_SAMPLES | 1].float().cpu().clone()
        first = self._tied_samples.setdefault(name, sample)
        if first is not sample and not first.equal(sample):
            raise ConfigError(f"The new head differs from {name}, to which the model's is tied.")
        return first is not sample

    def _read_by_a_start(self, stored: Iterable[str] | None) -> dict[str, TensorSpec]:
        """The tensors that affect the whole model, if it starts from a checkpoint of these."""
        names = None if stored is None else {*stored}
        tensors = manifest_of(self._model.spec, stored=names).tensors
        if self._model.cache_dtype == SCALED_CACHE_DTYPE:
            return tensors
        return {name: spec for name, spec in tensors.items() if not _KV_SCALE.fullmatch(name)}
