"""The folder, its index and the weights' checksums, without a model."""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.models.network import Network
from aioinfer.runner.disk.folder import BUCKETS, Folder, check_folder, open_folder
from aioinfer.runner.disk.identity import checksums, identify_rank, random_factors
from aioinfer.runner.disk.index import Entry, open_index

SIZE = 100


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("aioinfer.runner.disk.index._LOCK_SECONDS", 600)
    with open_folder(str(tmp_path)) as folder:
        yield folder


def save(folder, numbers, room=10, is_protected=False, demoted=(), age=0):
    """Save records as a rank does, in the order of their use."""
    now = time.time_ns() - age * 10**9
    entries = [Entry(f"{x:04x}", SIZE, now + at, is_protected) for at, x in enumerate(numbers)]
    with open_index(folder) as index:
        listed = index.add(b"model", entries, [f"{x:04x}" for x in demoted], room * SIZE)
        for name in listed:
            folder.write(name, memoryview(bytes(SIZE)))
        index.delete_unlisted(listed)


def held(folder):
    return sorted(int(name, 16) for bucket in BUCKETS for name in folder.names_in(bucket))


def test_the_least_recently_used_go_first_and_the_demoted_before_them(folder):
    save(folder, range(10), age=30)
    save(folder, [0], age=20)
    save(folder, [10, 11], demoted=[7], age=10)
    assert held(folder) == [0, 2, 3, 4, 5, 6, 8, 9, 10, 11]
    save(folder, [12], room=2)
    assert held(folder) == [11, 12]


@pytest.mark.parametrize(("count", "age", "kept"), [(7, 10, 7), (10, 10, 8), (7, 200_000, 0)])
def test_a_scan_spares_protected_records_within_their_share_and_age(folder, count, age, kept):
    save(folder, range(count), is_protected=True, age=age)
    for first in range(100, 160, 20):
        save(folder, range(first, first + 20))
    assert held(folder) == [*range(count - kept, count), *range(150 + kept, 160)]


def test_the_file_system_keeps_some_room(folder, monkeypatch):
    save(folder, range(10), room=50, age=10)
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 2 * SIZE)  # and a tenth of 50 must stay
    save(folder, [10], room=50)
    assert held(folder) == [*range(4, 11)]


def test_several_writers_keep_to_one_bound(folder):
    def write(first):
        for start in range(first, first + 200, 20):
            save(folder, range(start, start + 25), room=30)

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write, [0, 0, 100, 4000]))
    assert 0 < len(held(folder)) <= 30
    with closing(sqlite3.connect(folder.path / "index.sqlite3")) as index:
        assert index.execute("SELECT nbytes FROM totals").fetchall() == [(30 * SIZE,)]
        assert index.execute("SELECT count(*) FROM records").fetchall() == [(30,)]


@pytest.mark.parametrize("fault", ["garbage", "unknown version", "deleted"])
def test_an_index_that_is_lost_leaves_no_uncounted_file(folder, fault):
    save(folder, range(0, 2000, 200))
    path = folder.path / "index.sqlite3"
    if fault == "deleted":
        path.unlink()
    else:
        if fault == "garbage":
            path.write_bytes(b"not a database" * 100)
        else:
            with closing(sqlite3.connect(path)) as index:
                index.execute("PRAGMA user_version = 99")
        with pytest.raises(sqlite3.DatabaseError):
            save(folder, [1])
    save(folder, [1])
    assert held(folder) == [1]


def test_a_folder_that_others_could_have_prepared_is_not_trusted(tmp_path, monkeypatch):
    own = tmp_path / f"aioinfer-{os.geteuid()}"
    own.symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="cannot be used"):
        check_folder(str(tmp_path))
    own.unlink()
    own.mkdir()
    own.chmod(0o777)
    check_folder(str(tmp_path))
    assert own.stat().st_mode & 0o777 == 0o700

    other_user = os.geteuid() + 1
    own.rename(tmp_path / f"aioinfer-{other_user}")
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with pytest.raises(ConfigError, match="belongs to another user"):
        check_folder(str(tmp_path))


def test_a_gpus_checksums_are_the_exact_sums_and_show_every_bit():
    factors = random_factors(torch.device("cpu"))[:4]
    data = torch.randint(256, (39,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))[
        1:
    ]
    padded = bytes(data.tolist()) + bytes(10)
    words = [int.from_bytes(padded[at : at + 4], "little", signed=True) for at in range(0, 48, 4)]
    rows = [zip(words[at : at + 4], factors.tolist(), strict=True) for at in range(0, 12, 4)]
    sums = checksums(data, factors).tolist()
    assert [x % 2**64 for x in sums] == [sum(x * y for x, y in row) % 2**64 for row in rows]
    for bit in range(8 * len(data)):
        changed = data.clone()
        changed[bit // 8] ^= 1 << bit % 8
        assert checksums(changed, factors).tolist() != sums


def offloading(**extra):
    stated = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    return stated | {"kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("extra", "size", "path"),
    [
        ({"cpu_bytes_to_use": 2**31, "block_size": 64}, 2, None),
        (
            {
                "cpu_bytes_to_use": "1073741824",
                "secondary_tiers": [{"type": "fs", "root_dir": "/kv"}],
            },
            1,
            "/kv",
        ),
        ({"spec_name": "FSOffloadingSpec", "fs_backend": "gds", "root_dir": "/kv"}, 0, "/kv"),
    ],
)
def test_vllms_offloading_connector_sets_our_flags(extra, size, path):
    config = ModelConfig(kv_transfer_config=offloading(**extra))
    assert (config.kv_offloading_size, config.kv_offloading_dir) == (size, path)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "needs cpu_bytes_to_use"),
        ({"cpu_bytes_to_use": -1}, "cpu_bytes_to_use"),
        ({"secondary_tiers": [{"type": "obj"}]}, "one tier"),
        ({"secondary_tiers": [{"type": "fs"}]}, "root_dir"),
        ({"cpu_bytes_to_use": 1, "access_mode": "read"}, "access_mode"),
        ({"spec_name": "MySpec"}, "MySpec"),
    ],
)
def test_what_the_connector_cannot_do_is_refused(extra, message):
    with pytest.raises(ConfigError, match=message):
        ModelConfig(kv_transfer_config=offloading(**extra))


@pytest.mark.parametrize("is_gpu", [False, True])
def test_a_ranks_digest_covers_every_tensor_of_the_model_and_its_drafter(is_gpu):
    """A GPU's way runs on CPU tensors too."""
    tensors = [
        torch.zeros(3, 5, dtype=torch.bfloat16).T,
        torch.zeros(7, dtype=torch.float8_e4m3fn)[1:],
        torch.zeros(4, 4)[:, 0],
        torch.zeros(()),
    ]

    def network(own, drafter=None):
        named = [(str(index), tensor) for index, tensor in enumerate([*own, torch.zeros(0, 2)])]
        model = Mock(cache_specs=[], drafter=drafter, **{"parameters.named_tensors": lambda: named})
        model.named_tensors = partial(Network.named_tensors, model)
        return model

    model = network(tensors[:3], network(tensors[3:]))
    device = SimpleNamespace(name="card", id=torch.device("cpu"), is_gpu=is_gpu)
    digests = [identify_rank(model, device, (), lambda: None) for _ in range(2)]
    for tensor in tensors:
        tensor[(-1,) * tensor.ndim] = 1
        digests.append(identify_rank(model, device, (), lambda: None))
    assert digests[0] == digests[1] and len(set(digests)) == 5

    # An MTP module shares its target's parameters, which are hashed once.
    model.drafter = None
    alone = identify_rank(model, device, (), lambda: None)
    model.drafter = Mock(parameters=model.parameters)
    assert identify_rank(model, device, (), lambda: None) == alone
