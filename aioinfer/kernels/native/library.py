"""Compiles the C kernels for this processor, once for all starts, as Triton does for a GPU."""

import ctypes
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_FILES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = (
    "-O3",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-ffp-contract=fast",
    "-fopenmp",
    "-fPIC",
)
_COMPILE_TIMEOUT = 600  # seconds for one file, which takes 3 on an idle core


def load_library(defines: Sequence[str] = ()) -> ctypes.CDLL:
    """Load the kernels, or raise `OSError`. Import torch first, so that they share its OpenMP."""
    features = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    flags = [*_FLAGS, *_own_flags(), *defines]
    recipe = repr(([path.read_text() for path in _FILES], flags, features[:1], platform.libc_ver()))
    name = f"kernels-{xxh3_128_hexdigest(recipe.encode())}.so"
    with suppress(OSError, RuntimeError):  # no home, or one that cannot be written or run from
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aioinfer")
        cache.mkdir(parents=True, exist_ok=True)
        if not _is_whole(cache / name):
            with tempfile.TemporaryDirectory(dir=cache) as draft:
                code = (built := _compile(Path(draft, name), flags)).read_bytes()
                built.write_bytes(code + xxh3_128_digest(code))
                built.replace(cache / name)
        return ctypes.CDLL(str(cache / name))
    with tempfile.TemporaryDirectory(prefix="aioinfer-") as folder:
        return ctypes.CDLL(str(_compile(Path(folder, name), flags)))


def _is_whole(path: Path) -> bool:
    """Whether a library ends with its own digest. Loading a truncated one would be a SIGBUS."""
    stored = path.read_bytes() if path.exists() else b""
    return stored[-16:] == xxh3_128_digest(stored[:-16])


def _own_flags() -> list[str]:
    """The compiler flags for this processor, unless `AIOINFER_CFLAGS` sets others."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    try:
        return shlex.split(os.environ.get("AIOINFER_CFLAGS", native))
    except ValueError as error:
        raise OSError(f"AIOINFER_CFLAGS cannot be split into flags: {error}") from None


def _compile(target: Path, flags: list[str]) -> Path:
    """Compile the files side by side, in the target's folder, and link them."""

    def compile_file(source: Path) -> str:
        compiled = str(target.with_name(f"{source.stem}.o"))
        _run_compiler(*flags, "-c", str(source), "-o", compiled)
        return compiled

    sources = [path for path in _FILES if path.suffix == ".c"]
    sources.sort(key=lambda path: path.stat().st_size, reverse=True)  # the slowest start first
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = list(threads.map(compile_file, sources))
    _run_compiler(*flags, "-shared", *objects, "-o", str(target), "-lm")
    return target


def _run_compiler(*arguments: str) -> None:
    command = [os.environ.get("CC") or "cc", *arguments]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_COMPILE_TIMEOUT)
    except subprocess.SubprocessError as error:
        stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        raise OSError(f"{command[0]} failed: {stderr[:300] or error}") from None
