"""Runs the real `aioinfer` command on an emulated GPU, with one rank:

python -m tests.kernels.emulator.serving 90 MODEL --kernels triton --dtype bfloat16
"""

import logging
import sys

from aioinfer.cli.main import main
from tests.kernels.emulator import gpu


def serve(capability: int) -> None:
    """Logs the name of each launch, so that a test can see which kernels served a request."""
    gpu.log.addHandler(logging.StreamHandler())
    gpu.log.setLevel(logging.DEBUG)
    gpu.log.propagate = False
    with gpu.emulating(capability):
        main()


if __name__ == "__main__":
    serve(int(sys.argv.pop(1)))
