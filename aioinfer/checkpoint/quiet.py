"""Keeps libraries from writing into the server's log. What matters of it becomes our own error."""

import logging
import os
import warnings


def silence(library: str) -> None:
    """Call it after the import, which sets the library's own level.

    TRANSFORMERS_VERBOSITY and HF_HUB_VERBOSITY still bring the output back.
    """
    switch = "HF_HUB" if library == "huggingface_hub" else library.upper()
    if f"{switch}_VERBOSITY" not in os.environ:
        logging.getLogger(library).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=library)
