"""Windows into the tensors of safetensors files."""

from typing import Any

from safetensors import safe_open
from torch import Tensor

from aioinfer.checkpoint.spec import StoredTensor

_RESIDENT_BYTES = 128 << 20


class TensorFiles:
    """Pages stay resident while their file is open, so it is not kept open for long.

    Nor is it opened for every tensor: a header can list tens of thousands of experts' tensors.
    """

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._touched = 0

    def view(self, stored: StoredTensor) -> Tensor:
        """The whole tensor, unread. Copy what is wanted of it."""
        if self._touched > _RESIDENT_BYTES:
            self.close()
        if stored.file not in self._open:
            self._open[stored.file] = safe_open(stored.file, framework="pt")
        tensor: Tensor = self._open[stored.file].get_tensor(stored.key)
        self._touched += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._open.clear()
        self._touched = 0
