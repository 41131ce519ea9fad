"""The names of `vllm.utils.argparse_utils`."""

from aioinfer.library.engine_args import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
