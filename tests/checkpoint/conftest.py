import shutil

import pytest

from tests.tiny import make_checkpoint


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    model = make_checkpoint(root / "single")
    shutil.copytree(root / "single", root / "sharded", ignore=shutil.ignore_patterns("model.*"))
    model.save_pretrained(root / "sharded", max_shard_size="60KB")
    return root


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "single")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")
