"""Replicas render chats for each other, so they must agree on all that a template reads."""

import pytest

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.find import find_checkpoint
from aioinfer.replicas.identity import check_same_copy, identify_copy
from aioinfer.text.loading import load_tokenizer


def test_another_name_for_a_special_token_is_another_tokenizer(tiny):
    config = Config(model=str(tiny.folder))
    checkpoint = find_checkpoint(config, Progress())
    tokenizer = load_tokenizer(config, tiny.folder, checkpoint.spec.vocab_size)
    first = identify_copy(checkpoint, tokenizer, "weights")
    check_same_copy(first, identify_copy(checkpoint, tokenizer, "weights"), host=1)
    tokenizer.pretrained.bos_token = "a"
    with pytest.raises(ConfigError, match="tokenizer in use is not the same on host 1"):
        check_same_copy(first, identify_copy(checkpoint, tokenizer, "weights"), host=1)
