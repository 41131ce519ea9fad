"""Files that change are noticed, and no loaded weight depends on its file any more."""

import gc
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.identity import identify, unchanged, weights_fingerprint
from aioinfer.checkpoint.tensors import StoredTensor
from aioinfer.config.server import Config
from aioinfer.errors import CheckpointChangedError
from aioinfer.loader.find import find_checkpoint
from aioinfer.replicas.identity import check_same, identify_replica
from aioinfer.text.loading import load_tokenizer
from tests.checkpoint.folders import edit_json
from tests.families import UNPADDED
from tests.models.lora.making import make_adapter
from tests.quantization.models import FORMATS, make_quantized
from tests.speculation.driving import Driver
from tests.tiny import make_checkpoint


def flip_a_byte(file):
    """In place, between the samples, and with the modification time put back."""
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        time.sleep(0.005)
        file.chmod(before.st_mode)
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, before.st_size - 1)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), before.st_size - 1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_it(file):
    flip_a_byte(copy := shutil.copy2(file, file.with_name("copy")))
    copy.replace(file)


@pytest.mark.parametrize("change", [flip_a_byte, replace_it, Path.unlink])
def test_a_change_is_seen_during_a_load_and_before_the_next(tmp_path, change):
    (file := tmp_path / "weights").write_bytes(bytes(1 << 20))
    files = {str(file): identify(file)}
    with unchanged(files):
        file.read_bytes()
    with pytest.raises(CheckpointChangedError, match=str(file)), unchanged(files):
        change(file)
        raise ValueError("what reading half of each file leads to")
    with pytest.raises(CheckpointChangedError), unchanged(files):
        pytest.fail("the file was read")


def test_other_weights_are_seen_where_times_are_fixed(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() * 100_000)
    assert identify(tmp_path / "a").samples != identify(tmp_path / "b").samples


def test_hosts_tell_apart_checkpoints_that_differ_in_one_small_tensor(tmp_path):
    def fingerprint(name, norm):
        large = {key: torch.ones(1 << 20) for key in "az"}
        save_file(large | {"norm": torch.full([8], norm)}, tmp_path / name)
        return weights_fingerprint({"norm": StoredTensor(str(tmp_path / name), "norm")})

    assert fingerprint("own", 1.0) == fingerprint("copy", 1.0) != fingerprint("tuned", 2.0)


@pytest.mark.parametrize("kind", ["dense", "transformers", *FORMATS])
def test_no_weight_stays_mapped(tmp_path, kind):
    if kind in FORMATS:
        make_quantized(tmp_path, kind)
    else:
        make_checkpoint(tmp_path, "llama" if kind == "dense" else "olmo2", **UNPADDED)
    file = tmp_path / "model.safetensors"
    shutil.copy(file, tmp_path / "copy").replace(file)  # the test's own mapping is now "(deleted)"
    driver = Driver(tmp_path)
    gc.collect()
    assert driver.runner and f"{file}\n" not in Path("/proc/self/maps").read_text()


def test_an_adapter_is_known_by_its_content(tiny, tmp_path):
    projections = find_checkpoint(Config(model=str(tiny.folder)), Progress()).projections
    make_adapter(tiny, first := tmp_path / "first")
    copy, scaled, edited = (shutil.copytree(first, tmp_path / name) for name in "abc")
    edit_json(scaled / "adapter_config.json", lora_alpha=1)
    flip_a_byte(edited / "adapter_model.safetensors")
    specs = [read_adapter(folder, projections, 8) for folder in (first, copy, scaled, edited)]
    assert [each.identity == specs[0].identity for each in specs] == [True, True, False, False]

    store = Driver(tiny.folder, enable_lora=True).runner.adapters
    (copy / "adapter_model.safetensors").touch()
    store.read(1, specs[1])
    flip_a_byte(copy / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="has changed"):
        store.read(2, specs[1])


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"rms_norm_eps": 0.1}, "The config"),
        ("generation_config.json", {"eos_token_id": 5}, "The generation config"),
        ("tokenizer.json", {"decoder": {"type": "Fuse"}}, "The tokenizer"),
    ],
)
def test_a_replica_must_read_the_same_settings(tiny, tmp_path, file, change, named):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")

    def identity():
        checkpoint = find_checkpoint(config := Config(model=str(folder)), Progress())
        tokenizer = load_tokenizer(config, folder, checkpoint.spec.vocab_size)
        return identify_replica(checkpoint, tokenizer, {})

    check_same(first := identity(), identity())
    edit_json(folder / file, **change)
    with pytest.raises(CheckpointChangedError, match=named):
        check_same(first, identity())
