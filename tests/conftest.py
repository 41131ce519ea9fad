import gc
import os
import sys

import pytest

from aioinfer.base.progress import Progress
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.machine import cpus, nvidia
from tests import forking

# Before torch is imported. On tiny models, more threads would only spin against the other tests.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# Container images often set this. Every process would then compile our code and the tests anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
forking.install(nvidia.has_gpu())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait. A GPU's tests need all of it."""
    return 0 if nvidia.has_gpu() else min(cpus.usable_cores() + 1, 8)


def pytest_itemcollected(item):
    """The benchmarks' tests run among the slow ones, so that no core idles behind their longest."""
    if item.nodeid.startswith("tests/bench/"):
        item.add_marker("slow")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A walk over every library's objects takes seconds, for which a server drops its client."""
    gc.collect()
    gc.freeze()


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
