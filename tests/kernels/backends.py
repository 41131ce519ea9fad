"""The ways in which a test of numerics can run a kernel.

The fixtures `kernels`, `dtype` and `cases` follow a test's backend. A test runs on `EVERY` backend
unless it chooses some with `@on(...)`. A name may end in a type, as in "sm_89-float16".

    reference  torch, in float32
    native     the C kernels, in float32
    triton     Triton's interpreter, in float32
    sm_90      the code compiled for that GPU, emulated, in bfloat16; likewise sm_80, sm_100...

Where there is a real GPU, "triton" and every "sm_" run on it, once for each type.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from aioinfer.kernels import reference, triton
from aioinfer.kernels.native import Native
from tests.kernels.emulator import emulating

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

COMPILED = ("sm_90", "sm_80")
EVERY = ("reference", "reference-bfloat16", "native", "triton", *COMPILED)


@dataclass(frozen=True)
class Backend:
    name: str
    dtype: torch.dtype

    @classmethod
    def named(cls, text):
        name, _, dtype = text.partition("-")
        is_compiled = name.startswith("sm_")
        dtype = getattr(torch, dtype or ("bfloat16" if is_compiled else "float32"))
        return cls("triton" if ON_GPU and is_compiled else name, dtype)

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}"

    @contextmanager
    def active(self):
        """Yields the kernels."""
        if self.name == "reference":
            yield reference
        elif self.name == "triton":
            yield triton
        elif self.name == "native":
            if ON_GPU:
                pytest.skip("the C kernels are for a CPU")
            torch.set_num_threads(2)  # so that their loops are shared out
            try:
                yield Native()
            finally:
                torch.set_num_threads(1)
        else:
            with emulating(int(self.name.removeprefix("sm_"))):
                yield triton


def backend_fixture(*names):
    """Assign it to `backend` in a module, to choose for all of that module's tests."""

    @pytest.fixture(params=_distinct(names), ids=str)
    def backend(request):
        return request.param

    return backend


def on(*names):
    """Runs a test on the named backends, whether or not it asks for their fixtures."""

    def decorate(test):
        test = pytest.mark.usefixtures("kernels")(test)
        return pytest.mark.parametrize("backend", _distinct(names), indirect=True, ids=str)(test)

    return decorate


def _distinct(names):
    return list(dict.fromkeys(map(Backend.named, names)))
