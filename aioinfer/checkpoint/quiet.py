"""Keeps libraries out of the server's log. Their failures are reported by our own errors."""

import logging
import os
import warnings


def silence(library: str) -> None:
    """Silence a library. Call this after importing it, since the import sets its log level.

    TRANSFORMERS_VERBOSITY and HF_HUB_VERBOSITY still bring the output back.
    """
    switch = "HF_HUB" if library == "huggingface_hub" else library.upper()
    if f"{switch}_VERBOSITY" not in os.environ:
        logging.getLogger(library).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=library)
