import os

import pytest

from aioinfer.checkpoint.load import find_checkpoint, find_weights
from aioinfer.config import DEFAULT_MODEL, Config
from aioinfer.errors import UnavailableError
from aioinfer.progress import Progress


def downloaded(model):
    """A real model's folder."""
    config = Config(model=model)
    try:
        checkpoint = find_checkpoint(config, Progress())
        find_weights(config, checkpoint, Progress())
    except UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return checkpoint.folder


@pytest.fixture(scope="session")
def real_model():
    return downloaded(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def real_tokenizer(real_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama in transformers, with its checkpoint in `tiny.folder`."""
    from tests.tiny import make_checkpoint

    folder = tmp_path_factory.mktemp("tiny")
    model = make_checkpoint(folder, num_hidden_layers=4, max_position_embeddings=32768)
    model.folder = folder
    return model
