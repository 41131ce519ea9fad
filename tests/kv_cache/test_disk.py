"""The disk tier of one rank, in the test's own loop, against transformers."""

import asyncio
import errno
import os
import shutil
import threading
from contextlib import asynccontextmanager
from importlib.metadata import version

import pytest
import torch

from aioinfer.app.guest import guest_app
from aioinfer.config.server import Config
from aioinfer.engine.kv_cache.disk import link
from aioinfer.engine.request import Request
from aioinfer.errors import ConfigError
from aioinfer.runner.disk import cache
from aioinfer.runner.disk.folder import Folder
from aioinfer.specs.messages import SamplingParams
from tests.families import GEMMA3
from tests.models.hybrid.making import make_hybrid
from tests.models.lora.making import make_adapter
from tests.models.test_parity import random_prompts
from tests.tiny import make_checkpoint
from tests.training.making import assert_made_by, make_versions
from tests.weights.checkpoints import read, write

pytestmark = pytest.mark.asyncio

PATIENCE = 600  # seconds, so that no machine is too slow for a hit
[PROMPT] = random_prompts(100)
HIT = 96


class Served:
    def __init__(self, app, model, truth):
        self.app, self.control, self.engine, self.truth = app, model.control, model.engine, truth

    @property
    def stats(self):
        return self.engine.state().stats

    async def turn(self, prompt=PROMPT, truth=None, **fields):
        """Check a reply against transformers. Return its tokens, and how many were cached."""
        sampling = SamplingParams(temperature=0, logprobs=0)
        request = Request(
            prompts=[prompt], max_tokens=5, ignore_eos=True, sampling=sampling, **fields
        )
        with self.engine.generate(request) as generation:
            [delta] = await generation.whole()
            logprobs = [each.logprob for each in delta.logprobs]
            assert_made_by(truth or self.truth, prompt, delta.tokens, logprobs)
            return list(delta.tokens), generation.usage.cached_tokens

    async def cached(self, *arguments, **fields):
        return (await self.turn(*arguments, **fields))[1]

    async def save(self):
        await self.app.save_kv_cache(PATIENCE)

    async def lose_memory(self):
        await self.control.sleep()
        await self.control.wake_up()


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return make_versions(tmp_path_factory.mktemp("versions"))


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def serving(versions, disk):
    @asynccontextmanager
    async def serving(truth=versions[0], folder=None, **flags):
        settings = {
            "model": str(folder or truth.folder),
            "dtype": "float32",
            "kernels": "torch",
            "max_model_len": 256,
            "kv_cache_memory_bytes": 1 << 20,
            "kv_offloading_dir": str(disk),
            "kv_offloading_dir_size": 0.1,
            "kv_offloading_timeout": PATIENCE,
            "shutdown_timeout": PATIENCE,
        }
        async with guest_app(Config(**settings | flags)) as (app, model):
            yield Served(app, model, truth)

    return serving


def records(disk):
    return sorted(disk.glob("*/??/*"))


async def test_any_change_to_what_a_block_depends_on_is_a_miss(
    serving, versions, tmp_path, monkeypatch
):
    old = versions[0]
    async with serving() as first:
        assert await first.cached(cache_salt="a") == 0
    copy = shutil.copytree(old.folder, tmp_path / "copy")
    async with serving(folder=copy, max_num_seqs=3, kv_cache_memory_bytes=2 << 20) as again:
        assert [await again.cached(cache_salt=salt) for salt in "ba"] == [0, HIT]

    tensors = read(copy)
    tensors["model.layers.0.mlp.up_proj.weight"].view(torch.uint8)[37, 20] ^= 1  # the lowest bit
    write(copy, tensors)
    changes = [{"folder": copy}, {"block_size": 8}, {"hf_overrides": {"rms_norm_eps": 1.001e-6}}]
    for change in changes:
        async with serving(**change) as changed:
            assert await changed.cached(cache_salt="a") == 0, change
    upgrades = {
        "NUMERICS_VERSION": link.NUMERICS_VERSION + 1,
        "version": lambda library: "99" if library == "transformers" else version(library),
    }
    for name, value in upgrades.items():
        with monkeypatch.context() as patch:
            patch.setattr(link, name, value)
            async with serving() as changed:
                assert await changed.cached(cache_salt="a") == 0, name


async def test_transformers_own_layers_are_known_by_their_weights_too(serving, versions):
    old, new = versions
    for truth, cached in (old, 0), (new, 0), (old, HIT):
        async with serving(truth, model_impl="transformers") as served:
            assert await served.cached() == cached


async def test_an_adapter_is_known_by_its_content(serving, versions, tmp_path):
    adapters = [make_adapter(versions[0], tmp_path / str(seed), seed) for seed in range(2)]
    async with serving(lora_modules=(f"a={tmp_path}/0",)) as first:
        assert await first.cached(truth=adapters[0], adapter="a") == 0
    async with serving(lora_modules=(f"a={tmp_path}/1", f"b={tmp_path}/0")) as second:
        assert await second.cached() == 0
        assert await second.cached(truth=adapters[1], adapter="a") == 0
        assert await second.cached(truth=adapters[0], adapter="b") == HIT


async def test_a_sleep_keeps_the_records_and_each_version_of_the_weights_has_its_own(
    serving, versions, disk
):
    old, new = versions
    async with serving() as served:
        assert await served.cached() == 0
        await served.lose_memory()
        assert await served.cached() == HIT
        await served.control.update_weights(new.folder)
        assert await served.cached(truth=new) == 0
        await served.save()
        await served.control.update_weights(old.folder)
        assert await served.cached() == HIT
    async with serving(new) as served:
        assert await served.cached() == HIT
        await served.save()
        await served.control.update_weights(old.folder)
        served.engine.reset_prefix_cache()  # before any request has met the updated weights
        await served.save()
        assert not records(disk)


async def test_two_models_share_a_folder_and_a_reset_erases_only_its_own(serving, versions, disk):
    async with serving() as first, serving() as twin, serving(versions[1]) as other:
        assert [await first.cached(), await other.cached()] == [0, 0]
        await asyncio.gather(first.save(), other.save())
        assert await twin.cached() == HIT
        await twin.save()
        num_records = len(records(disk))

        await first.control.sleep()
        first.engine.reset_prefix_cache()
        await first.save()
        assert len(records(disk)) == num_records // 2
        await first.control.wake_up()
        assert await first.cached() == 0
        await asyncio.gather(first.lose_memory(), other.lose_memory())
        assert [await first.cached(), await other.cached()] == [HIT, HIT]


@pytest.mark.parametrize("kind", ["hybrid", "windows"])
async def test_conversations_far_larger_than_memory_come_back(serving, tmp_path, kind):
    folder = tmp_path / "model"
    if kind == "hybrid":
        truth = make_hybrid(folder, "qwen3.5")
    else:
        truth = make_checkpoint(folder, "gemma3_text", **GEMMA3)
    prompts = random_prompts(*range(150, 160))
    async with serving(truth, folder, kv_cache_memory_bytes=400_000) as served:
        for prompt in prompts:
            prompt += [*(await served.turn(prompt))[0], 1, 2]
            await served.save()
        assert served.stats.disk_read_blocks == 0
        for prompt in prompts:
            assert await served.cached(prompt) >= 144
            await served.save()  # a save under way would pin host memory that the next read needs
        assert served.stats.disk_read_blocks >= 45


async def test_a_bad_record_is_a_miss_and_is_replaced(serving, disk):
    def flip(path, _):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    def link_to(path, other):
        path.unlink()
        path.symlink_to(other)

    damages = [
        flip,
        lambda path, _: os.truncate(path, 100),
        lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
        lambda path, other: shutil.copy(other, path),
        lambda path, _: path.unlink(),
        link_to,
    ]
    async with serving() as served:
        await served.turn()
        await served.lose_memory()
        paths = records(disk)
        hits = []
        for damage, path, other in zip(damages, paths, [*paths[1:], paths[0]], strict=True):
            damage(path, other)
            hits.append(await served.cached())
            await served.lose_memory()
        assert sorted(hits) == [*range(0, HIT, 16)]  # each damage was to another block
        assert await served.cached() == HIT


async def test_a_disk_that_is_full_or_gone_fails_no_request(serving, disk, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with serving() as served:
        with monkeypatch.context() as patch:
            patch.setattr(os, "writev", full)
            for _ in range(2):
                assert await served.cached() == 0
                await served.lose_memory()
        assert not records(disk) and served.stats.disk_errors >= 2
        assert caplog.text.count("No space left on device") == 1

        shutil.rmtree(disk)
        disk.touch()  # so that the folder cannot be made again
        assert await served.cached() == 0
        await served.lose_memory()
        served.engine.reset_prefix_cache()
        await served.save()  # as at a stop, which does not wait for the folder to return
        assert "was not saved" not in caplog.text

        disk.unlink()
        await served.save()
        assert await served.cached() == 0
        await served.lose_memory()
        assert await served.cached() == HIT


@pytest.mark.parametrize("call", ["has", "read", "write"])
async def test_a_disk_that_hangs_holds_up_no_request(serving, monkeypatch, call):
    is_back, has_hung = threading.Event(), threading.Event()
    original = getattr(Folder, call)

    def hang(*arguments):
        has_hung.set()
        is_back.wait()
        return original(*arguments)

    async with serving() as served:
        await served.turn()
    async with serving() as served:
        monkeypatch.setattr(Folder, call, hang)
        try:
            if call == "write":
                await served.turn(PROMPT[::-1])
            else:
                waiting = asyncio.create_task(served.cached())
            await asyncio.to_thread(has_hung.wait)
            await served.turn(PROMPT[:10])  # too short for a lookup
            if call == "write":  # more than host memory holds, beside the pinned batch
                await asyncio.gather(*map(served.turn, random_prompts(*range(200, 204))))
                assert await served.cached() == HIT
            else:
                assert not waiting.done()
        finally:
            is_back.set()
        assert call == "write" or await waiting == HIT


async def test_a_request_is_computed_once_the_disk_is_late(serving, monkeypatch, caplog):
    is_back = threading.Event()
    calls = []
    monkeypatch.setattr(Folder, "has", lambda *_: calls.append(1) or not is_back.wait())
    async with serving(kv_offloading_timeout=0.01) as served:
        try:
            assert [await served.cached(each) for each in random_prompts(50, 51, 52)] == [0] * 3
            assert served.stats.disk_errors == 1
            assert len(calls) <= 2  # one lookup and one save, and no thread for each request
        finally:
            is_back.set()
    assert "--kv-offloading-timeout" in caplog.text


async def test_the_folder_is_private_and_bounded(serving, disk):
    disk.mkdir(0o755)
    (disk / "notes.txt").write_text("not ours")
    limit = 400_000
    async with serving(kv_offloading_dir_size=limit / 2**30) as served:
        prompts = random_prompts(*range(100, 112))
        for prompt in prompts:
            await served.turn(prompt)
            await served.save()
        await served.lose_memory()
        assert [await served.cached(prompts[index]) for index in (-1, 0)] == [HIT, 0]
    [own] = disk.glob("aioinfer-*")
    assert not any(path.stat().st_mode & 0o077 for path in [own, *own.rglob("*")])
    assert limit / 2 < sum(path.stat().st_size for path in own.rglob("*") if path.is_file()) < limit
    assert (disk / "notes.txt").exists() and disk.stat().st_mode & 0o700 == 0o700


async def test_a_file_without_a_row_is_swept_but_not_by_every_save(serving, disk, monkeypatch):
    monkeypatch.setattr(cache, "BUCKETS", ["00"])
    monkeypatch.setattr(cache, "_SWEEP_SECONDS", 10**6)
    async with serving() as served:
        await served.turn()
    [own] = disk.glob("aioinfer-*")
    orphan = own / "00" / ("0" * 32)
    orphan.parent.mkdir(exist_ok=True)
    async with serving() as served:
        for salt, is_swept in ("a", True), ("b", False):
            orphan.touch()
            await served.turn(cache_salt=salt)
            await served.save()
            assert orphan.exists() != is_swept


async def test_a_folder_that_cannot_be_used_is_refused_at_the_start(serving, disk):
    disk.touch()
    with pytest.raises(ConfigError, match=r"--kv-offloading-dir .* Not a directory"):
        async with serving():
            pass
