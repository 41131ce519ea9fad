"""The progress bar of a call to `LLM`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aioinfer.base.bar import Bar
from aioinfer.library.batching import Batch

UseTqdm = bool | Callable[..., Any]
"""Whether to show a bar, or the class of tqdm's to show it with."""


@contextmanager
def progress_bar(batch: Batch[Any], use_tqdm: UseTqdm) -> Iterator[Callable[[], None]]:
    """Yield a function that redraws the bar.

    The caller's thread must call it, since a notebook puts only that thread's output in the cell.
    """
    make_bar = use_tqdm if callable(use_tqdm) else partial(Bar, disable=not use_tqdm)
    start = time.monotonic()
    num_shown = 0

    def redraw() -> None:
        nonlocal num_shown
        if tokens := batch.num_generated_tokens:
            speed = tokens / (time.monotonic() - start)
            bar.set_postfix_str(f"{speed:,.0f} output tokens/s", refresh=False)
        finished = batch.num_finished
        bar.update(finished - num_shown)
        num_shown = finished

    with make_bar(total=batch.size, desc="Processed prompts", dynamic_ncols=True) as bar:
        yield redraw
        redraw()
