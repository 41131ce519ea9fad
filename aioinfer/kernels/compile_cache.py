"""Finds a writable folder for Triton's cache, even with a read-only home or an unknown uid."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def writable_cache() -> Iterator[None]:
    """Use Triton's own folder, or else systemd's, or else a temporary one for this block."""
    from triton import knobs

    folders = [Path(knobs.cache.dir)]
    if service := os.environ.get("CACHE_DIRECTORY"):
        folders.append(Path(service.split(":")[0], "triton"))
    with ExitStack() as stack:
        folder = next(filter(_is_writable, folders), None)
        if folder is None:
            log.warning(
                "%s is not writable, so kernels are compiled at every start. "
                "Set TRITON_CACHE_DIR to a folder that is.",
                folders[0],
            )
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aioinfer-")))
        stack.enter_context(knobs.cache.scope())
        knobs.cache.dir = str(folder)
        yield


def _is_writable(folder: Path) -> bool:
    if folder.parts[:1] == ("~",):  # a uid that has no home
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
