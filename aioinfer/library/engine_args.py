"""The model's flags on a script's own command line, under vLLM's names."""

import argparse
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from aioinfer.cli.options import Option, Vocabulary
from aioinfer.config.model import ModelConfig


class EngineArgs(argparse.Namespace):
    """The keywords of an `LLM`, for `LLM.from_engine_args` or `LLM(**vars(args))`."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for each of the model's settings. vLLM's other flags are accepted unlisted."""
        vocabulary = Vocabulary({})
        group = parser.add_argument_group("The model")
        for name in _flag_names(vocabulary):
            names = [f"--{name}"]
            details: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            arity = vocabulary.arity(name)
            if option := vocabulary.options.get(name):
                names += [option.short] if option.short else []
                details = {"default": option.default, "help": option.description.replace("%", "%%")}
                if arity == "one":
                    details["type"] = partial(_convert, option)
            if arity == "switch":
                details["action"] = argparse.BooleanOptionalAction
            elif arity == "many":
                details["nargs"] = "+"
            group.add_argument(*names, **details)
        parser.set_defaults(seed=0)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Take the model's settings from a script's arguments, and leave the script's own."""
        known = {name.replace("-", "_") for name in _flag_names(Vocabulary({}))}
        return cls(**{name: value for name, value in vars(args).items() if name in known})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Reads `--max_model_len` as `--max-model-len`."""

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = sys.argv[1:] if args is None else args
        dashed = [re.sub(r"^--[\w-]+", self._spelling, word) for word in words]
        return super().parse_known_args(dashed, namespace)

    def _spelling(self, flag: re.Match[str]) -> str:
        return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")


def _flag_names(vocabulary: Vocabulary) -> list[str]:
    """A foreign flag of one word, such as --url, is left for the script to define."""
    fields = ModelConfig.__struct_fields__
    own = [name for name, option in vocabulary.options.items() if option.field in fields]
    return own + [name for name in vocabulary.foreign if "-" in name]


def _convert(option: Option, text: str) -> object:
    try:
        return option.convert(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
