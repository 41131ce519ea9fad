"""Reads a tokenizer from a folder."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from aioinfer.checkpoint.files import read_json
from aioinfer.config import Config
from aioinfer.errors import ConfigError
from aioinfer.text.tokenizer import Tokenizer


def load_tokenizer(config: Config, folder: Path, vocab_size: int) -> Tokenizer:
    from transformers import AutoConfig, AutoTokenizer

    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        if config.load_format == "dummy":
            return _stand_in(vocab_size)
        raise ConfigError(
            f"{config.model} has no tokenizer: none of {', '.join(_VOCABULARY_FILES)}."
        )
    try:
        pretrained: Any = AutoTokenizer.from_pretrained(
            folder,
            config=AutoConfig.for_model(
                **read_json(folder / "config.json")
            ),  # which may have a BOM
            trust_remote_code=config.trust_remote_code,
            local_files_only=True,
        )
    except Exception as error:  # the loaders raise every type there is, `Exception` included
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it runs its own Python code. If you trust that, add --trust-remote-code."
        raise ConfigError(f"The tokenizer in {folder} cannot be loaded: {reason}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer in {folder} is a {type(pretrained).__name__}, which is not built on "
            "the `tokenizers` library. Use a copy of the model that has a tokenizer.json."
        )
    return Tokenizer(pretrained)


_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def _stand_in(vocab_size: int) -> Tokenizer:
    """For dummy weights that come with no tokenizer: bytes, then tokens that spell their id."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"<{id}>" for id in range(len(alphabet), vocab_size))]
    backend = Backend(models.BPE({word: id for id, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template))
