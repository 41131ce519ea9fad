"""Triton builds a small C extension when it first meets a GPU. This checks that it can."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from aioinfer.errors import ConfigError

_OR_TORCH = "To run without Triton, more slowly, pass --kernels torch."


def require_compiler() -> None:
    """Check for a compiler and Python's headers, in the places that Triton looks."""
    chosen = os.environ.get("CC")
    if chosen is not None and not shutil.which(chosen):
        raise ConfigError(
            f"Triton needs a C compiler, and CC={chosen!r} is not a program. Set CC to one, "
            f"without arguments, or unset it. {_OR_TORCH}"
        )
    if chosen is None and not (shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError(
            "Triton needs a C compiler, and neither gcc nor clang is on PATH. Run "
            f"`apt install build-essential` or `dnf install gcc`, or set CC. {_OR_TORCH}"
        )
    if not (header := _python_header()).is_file():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise ConfigError(
            f"Triton needs Python's C headers, and {header} is missing. Run "
            f"`apt install {python}-dev` or `dnf install {python}-devel`. {_OR_TORCH}"
        )


def _python_header() -> Path:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's own, which points into /usr/local
        scheme = "posix_prefix"
    return Path(sysconfig.get_path("include", scheme)) / "Python.h"
