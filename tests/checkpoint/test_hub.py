"""Downloads, against a mock Hub and once against the real one."""

import errno
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download, scan_cache_dir
from safetensors.torch import save_file

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.checkpoint.hub import download
from aioinfer.checkpoint.hub import repo as hub_module
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, UnavailableError
from tests.checkpoint.folders import edit_json, load, write_sentence_files
from tests.checkpoint.mock_hub import NAME, MockHub
from tests.checkpoint.published import move_out
from tests.servers import wait_for
from tests.weights.checkpoints import read, write

SMALL = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def point_at(url, monkeypatch):
    """The client reads HF_ENDPOINT once, when it is imported."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    point_at(hub.url, monkeypatch)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield hub
    hub.stop()


def weight_files(folder):
    return sorted(path.name for path in folder.glob("model*"))


def test_downloads_what_is_needed_and_then_nothing(hub, sharded):
    needed = sorted(SMALL + weight_files(sharded))
    (sharded / "original").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "vocab.json", "code.py"):
        (sharded / name).write_text(name)
    (sharded / "original/config.json").write_text("{}")
    commit = hub.publish(sharded)

    progress = Progress()
    first = load(NAME, progress)
    assert hub.downloads() == needed
    assert progress.phase == "downloading"

    progress = Progress()
    assert load(NAME, progress) == first
    assert hub.requests == []
    assert progress.phase == "starting"

    cache = scan_cache_dir(constants.HF_HUB_CACHE)  # other programs can use it too
    assert not cache.warnings
    assert [repo.refs["main"].commit_hash for repo in cache.repos] == [commit]

    load(NAME, trust_remote_code=True)
    assert hub.downloads() == ["code.py", "vocab.json"]


def test_a_shard_without_needed_tensors_is_left(hub, sharded):
    save_file({"mtp.fc.weight": torch.ones(2)}, sharded / "model-mtp.safetensors")
    listing = sharded / "model.safetensors.index.json"
    files = json.loads(listing.read_text())["weight_map"]
    edit_json(listing, weight_map=files | {"mtp.fc.weight": "model-mtp.safetensors"})
    hub.publish(sharded)
    _, index = load(NAME)
    used = {stored.file.rsplit("/", 1)[1] for stored in index.values()}
    assert {name for name in hub.downloads() if name.endswith(".safetensors")} == used
    assert len(used) < len(list(sharded.glob("*.safetensors")))


def test_a_tokenizer_in_older_files(hub, single):
    (single / "tokenizer.json").rename(single / "tokenizer.model")
    hub.publish(single)
    assert (load(NAME)[0].folder / "tokenizer.model").exists()


def test_weights_after_a_dummy_run_come_from_the_same_commit(hub, single, sharded):
    hub.publish(single)
    assert load(NAME, load_format="dummy")[1] is None
    assert hub.downloads() == SMALL
    hub.publish(sharded)
    load(NAME)
    assert hub.downloads() == ["model.safetensors"]


@pytest.mark.parametrize("tried_before", [False, True])
def test_a_mirror_that_lists_a_commit_which_it_lacks(hub, single, tmp_path, tried_before):
    commit = hub.publish(single)
    hub.listed_as = {"main": "f" * 40}
    if tried_before:
        hub.refusals = {"resolve": (503, "")}
        with pytest.raises((ConfigError, UnavailableError)):
            load(NAME)
        hub.refusals = {}
    assert load(NAME)[0].folder.name == commit
    assert (tmp_path / "cache/models--acme--tiny/refs/main").read_text() == commit


def test_a_repository_of_only_a_config_is_cached_too(hub, single):
    for path in single.iterdir():
        if path.name != "config.json":
            path.unlink()
    hub.publish(single)
    load(NAME, load_format="dummy")
    assert hub.downloads() == ["config.json"]
    load(NAME, load_format="dummy")
    assert hub.requests == []


@pytest.mark.parametrize("part", ["generation_config.json", "chat_template", "model-00002"])
def test_an_interrupted_download_completes(hub, sharded, part):
    hub.publish(sharded)
    hub.refusals = {part: (403, "")}
    with pytest.raises(ConfigError, match="refuses access"):
        load(NAME)
    hub.refusals = {}
    load(NAME)
    assert hub.downloads() == sorted(SMALL + weight_files(sharded))


@pytest.mark.parametrize("missing", [[], ["generation_config.json"], SMALL[2:]])
def test_a_cache_that_another_program_filled(hub, single, missing):
    hub.publish(single)
    for name in {*SMALL, "model.safetensors"} - {*missing}:
        hf_hub_download(NAME, name)
    hub.downloads()
    load(NAME)
    assert bool(hub.requests) == bool(missing)
    assert hub.downloads() == missing


def test_such_a_cache_is_used_when_the_hub_cannot_vouch_for_it(hub, single, caplog):
    (single / "generation_config.json").unlink()
    hub.publish(single)
    for path in single.iterdir():
        hf_hub_download(NAME, path.name)
    hub.stop()
    assert load(NAME)[1]
    assert "cannot say if files are missing" in caplog.text


@pytest.mark.parametrize("by_commit", [False, True])
def test_revision_and_download_dir(hub, single, sharded, tmp_path, by_commit):
    hub.publish(sharded)
    commit = hub.publish(single, "refs/pr/1")
    settings = {"revision": commit if by_commit else "refs/pr/1", "download_dir": f"{tmp_path}/big"}
    checkpoint, _ = load(NAME, **settings)
    assert checkpoint.folder == tmp_path / "big/models--acme--tiny/snapshots" / commit
    assert "model.safetensors" in hub.downloads()
    assert not (tmp_path / "cache").exists()
    load(NAME, **settings)
    assert hub.requests == []


def test_a_refused_model_costs_no_weights(hub, single):
    edit_json(single / "config.json", quantization_config={"quant_method": "gptq", "bits": 3})
    hub.publish(single)
    with pytest.raises(ConfigError, match="bits is 3"):
        load(NAME)
    assert hub.downloads() == SMALL


@pytest.mark.parametrize(
    ("pattern", "renamed", "words"),
    [
        ("config.json", "adapter_config.json", "acme/tiny has no config.json. It is an adapter"),
        ("model-00002*", "other", "incomplete on the Hub: model-00002"),
        ("model*", "pytorch_model.bin", r"only in pickled \.bin"),
    ],
)
def test_an_incomplete_repository(hub, sharded, pattern, renamed, words):
    for path in list(sharded.glob(pattern)):
        path.replace(sharded / renamed)
    hub.publish(sharded)
    with pytest.raises(ConfigError, match=words):
        load(NAME)
    assert not [name for name in hub.downloads() if name.endswith((".bin", ".safetensors"))]


@pytest.mark.parametrize(
    ("settings", "refusals", "kind", "words"),
    [
        ({}, {"resolve": (401, "GatedRepo")}, ConfigError, "is gated.*HF_TOKEN"),
        ({"model": "acme/tinny"}, {}, ConfigError, "neither a folder nor a model on the Hub"),
        ({"revision": "v9"}, {}, ConfigError, "no revision 'v9'"),
        ({}, {"api": (503, "")}, UnavailableError, "out of reach.*503"),
        ({}, {"api": (429, "")}, UnavailableError, r"too many requests \(HTTP 429.*HF_TOKEN"),
        ({}, {"api": (402, "")}, ConfigError, r"until a bill is paid \(HTTP 402"),
        ({}, {"tree": (403, "")}, ConfigError, "refuses access"),
        ({}, {"api": (200, "")}, UnavailableError, "HTTPS_PROXY"),
    ],
)
def test_the_hub_says_no(hub, single, settings, refusals, kind, words):
    hub.publish(single)
    hub.refusals = refusals
    with pytest.raises(kind, match=words) as caught:
        load(**{"model": NAME} | settings)
    assert "\n" not in str(caught.value)


@pytest.mark.timeout(15)  # the client's own retries would take longer
@pytest.mark.parametrize("half_cached", [False, True])
@pytest.mark.parametrize("silent", [False, True])
def test_unreachable(hub, single, monkeypatch, half_cached, silent):
    hub.publish(single)
    if half_cached:
        load(NAME, load_format="dummy")
    monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if silent:
            dead.listen()
        point_at(f"http://127.0.0.1:{dead.getsockname()[1]}", monkeypatch)
        with pytest.raises(UnavailableError, match=r"127\.0\.0\.1:\d+ is out of reach"):
            load(NAME)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        load(NAME)
    assert hub.requests == []


def test_a_disk_that_is_too_small(hub, single):
    hub.publish(single)
    hub.claimed_size = 2**60
    with pytest.raises(ConfigError, match=r"needs .* GiB more.*--download-dir"):
        load(NAME)
    assert hub.downloads() == SMALL


def test_a_disk_that_fills_up(hub, single, monkeypatch):
    def write_to_a_full_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub.publish(single)
    monkeypatch.setattr(file_download, "http_get", write_to_a_full_disk)
    with pytest.raises(ConfigError, match="disk filled up"):
        load(NAME)


def test_an_unwritable_cache(hub, single):
    hub.publish(single)
    with pytest.raises(ConfigError, match=r"cannot be downloaded to .*may write"):
        load(NAME, download_dir=str(single / "config.json/cache"))


def test_the_token_is_sent_unless_it_cannot_be_read(hub, single, monkeypatch):
    hub.publish(single)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(single))  # a folder
    load(NAME, load_format="dummy")
    assert hub.credentials == {None}

    hub.credentials.clear()
    monkeypatch.setenv("HF_TOKEN", "made-up")
    load(NAME)
    assert hub.credentials == {"Bearer made-up"}


def test_the_token_is_withheld_if_the_user_says_so(hub, single, monkeypatch):
    hub.publish(single)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    load(NAME)
    assert hub.credentials == {None}


def test_a_commit_of_64_digits(hub, single):
    hub.hash = hashlib.sha256
    commit = hub.publish(single)
    assert load(NAME)[0].folder.name == commit and len(commit) == 64
    hub.downloads()
    load(NAME)
    load(NAME, revision=commit)
    assert hub.requests == []


def test_a_file_whose_name_looks_like_a_pattern(hub, single):
    for name in "a[1].py", "a1.py":
        (single / name).write_text(name)
    hub.publish(single)
    hub_module.HubRepo(Config(model=NAME), Progress()).fetch(["a[1].py"])
    assert hub.downloads() == ["a[1].py"]


def test_shards_come_side_by_side(hub, sharded, monkeypatch):
    hub.publish(sharded)
    together, http_get = threading.Barrier(2, timeout=60), file_download.http_get

    def get(url, *arguments, **options):
        if "model-00001" in url or "model-00002" in url:
            together.wait()
        return http_get(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", get)
    assert load(NAME)[1]


def test_files_that_the_client_passes_over_are_an_error(hub, single):
    hub.publish(single)
    for name in SMALL:
        hf_hub_download(NAME, name)
    hub.refusals = {"tree": (403, "")}
    with pytest.raises(UnavailableError, match=r"did not deliver model\.safetensors"):
        load(NAME)


def test_a_rate_limit_is_logged_and_waited_out_as_progress(hub, single, caplog, capfd, monkeypatch):
    hub.publish(single)
    load(NAME, load_format="dummy")
    monkeypatch.setattr(download, "_WARNING_SECONDS", 0.2)
    hub.limited, progress = {"resolve": time.monotonic() + 3}, Progress()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, NAME, progress)
        wait_for(lambda: "limiting the rate" in caplog.text)
        ticks = progress.ticks
        wait_for(lambda: progress.ticks > ticks)
        assert loading.result()[1]
    assert capfd.readouterr().err == ""  # where the client would write its own words


def test_a_long_pause_is_no_progress_until_the_cache_grows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(download, "_MAX_PAUSE_SECONDS", 0.4)
    monkeypatch.setattr(download, "_WARNING_SECONDS", 0.4)
    progress = Progress()
    with download.tracked(tmp_path, progress):
        wait_for(lambda: "stood still" in caplog.text)
        ticks = progress.ticks
        time.sleep(1.1)
        assert progress.ticks == ticks
        (tmp_path / "a neighbour's").write_text("bytes")
        wait_for(lambda: progress.ticks > ticks)


def test_a_rate_limit_on_the_listing_says_when_to_come_back(hub):
    hub.limited = {"api": time.monotonic() + 200}
    with pytest.raises(UnavailableError, match=r"HTTP 429\)\. Try again in (200|1\d\d) s"):
        load(NAME)


def test_a_stopped_download_leaves_no_partial_file_of_its_own(hub, single, tmp_path, monkeypatch):
    hub.publish(single)
    load(NAME, load_format="dummy")
    [blobs] = tmp_path.glob("cache/*/blobs")
    (theirs := blobs / "other.1.incomplete").touch()
    hub.seconds_per_piece = 0.5
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 14)
    monkeypatch.setattr(download, "_STOP_SECONDS", 60)
    progress = Progress()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, NAME, progress)
        wait_for(lambda: len(list(blobs.glob("*.incomplete"))) == 2)
        progress.stop()  # after which a server exits at once
        assert list(blobs.glob("*.incomplete")) == [theirs]
        assert isinstance(loading.exception(), UnavailableError)


def test_a_file_that_another_commit_brought_needs_no_room(hub, single, tmp_path, monkeypatch):
    hub.publish(single)
    load(NAME)
    commit = hub.publish(single)
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert load(NAME, revision=commit)[1]


def test_two_servers_share_a_download_and_both_make_progress(hub, single, monkeypatch):
    hub.publish(single)
    load(NAME, load_format="dummy")
    hub.downloads()
    hub.seconds_per_piece = 0.25
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 14)
    idle, both = Progress(), [Progress(), Progress()]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda progress: load(NAME, progress), both)
    assert first == second
    assert hub.downloads() == ["model.safetensors"]

    load(NAME, idle)
    waiter, fetcher = sorted(progress.ticks - idle.ticks for progress in both)
    assert fetcher > (single / "model.safetensors").stat().st_size >> 14
    assert waiter > 4  # three are for listing, starting and ending


def test_a_stop_while_a_neighbour_downloads_prints_no_traceback(hub, single, monkeypatch):
    hub.publish(single)
    load(NAME, load_format="dummy")
    progress, uncaught = Progress(), []

    def wait_for_a_neighbour(*_, **__):
        [watcher] = (each for each in threading.enumerate() if each.name == "download-watcher")
        progress.stop()
        watcher.join()
        progress.tick()

    monkeypatch.setattr(hub_module, "snapshot_download", wait_for_a_neighbour)
    monkeypatch.setattr(threading, "excepthook", uncaught.append)
    with pytest.raises(UnavailableError, match="Stopped while downloading"):
        load(NAME, progress)
    assert not uncaught


def test_a_terminal_gets_a_bar(hub, single, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    hub.publish(single)
    monkeypatch.setattr(sys, "stderr", Terminal())
    load(NAME)
    assert "Downloading bytes" in sys.stderr.getvalue()


def test_a_fresh_process_stays_light_silent_and_alone(hub, single, tmp_path):
    edit_json(single / "config.json", pad_token_id=-5)  # which transformers warns of
    hub.publish(single)
    script = f"""
import logging, multiprocessing, sys, psutil
multiprocessing.set_start_method("forkserver")
logging.basicConfig(level=logging.INFO)
import aioinfer.machine.nvidia, aioinfer.machine.toolchain
from tests.checkpoint.folders import load
assert not {{"torch", "transformers"}} & sys.modules.keys()
assert load({NAME!r}, download_dir={str(tmp_path / "fresh")!r})[1]
assert not psutil.Process().children()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_real_default_model():
    try:
        checkpoint, index = load(DEFAULT_MODEL)
    except UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    spec = checkpoint.spec
    assert (len(spec.layers), spec.heads, spec.kv_heads, spec.max_length) == (30, 9, 3, 8192)
    assert (spec.tied_head, spec.dtype, checkpoint.eos_token_ids) == (True, "bfloat16", {2})
    assert len(index) == 30 * 9 + 2
    assert (checkpoint.folder / "tokenizer.json").exists()


def test_another_tokenizer_brings_only_its_own_files(hub, single):
    commit = hub.publish(single, ref="v2")
    checkpoint, _ = load(single, tokenizer=NAME, tokenizer_revision="v2", revision="unrelated")
    assert (checkpoint.folder, checkpoint.tokenizer_folder.name) == (single, commit)
    assert hub.downloads() == [name for name in SMALL if name != "generation_config.json"]
    load(single, tokenizer=NAME, tokenizer_revision="v2")
    assert hub.requests == []
    with pytest.raises(ConfigError, match=r"tokenizer cannot be found.*--tokenizer-revision"):
        load(single, tokenizer=NAME)


def test_a_replaced_tokenizer_is_not_downloaded(hub, single):
    hub.publish(single)
    assert load(NAME, tokenizer=str(single))[0].tokenizer_folder == single
    assert hub.downloads() == ["config.json", "generation_config.json", "model.safetensors"]


def test_an_embedders_files_are_fetched_and_then_it_starts_offline(hub, single):
    write_sentence_files(single, {"pooling_mode": "mean"})
    (single / "tokenizer.json").rename(single / "vocab.txt")
    hub.publish(single)
    first = load(NAME)
    assert (first[0].spec.head, first[0].pooler.method) == (None, "mean")
    assert {"1_Pooling/config.json", "vocab.txt"} < {*hub.downloads()}
    assert (first[0].folder / "sentence_bert_config.json").exists()
    assert load(NAME) == first
    assert hub.requests == []


def test_an_embedder_that_transformers_cached_gets_its_pooling(hub, single):
    edit_json(single / "config.json", architectures=["LlamaModel"])
    write_sentence_files(single, {"pooling_mode": "mean"})
    hub.publish(single)
    for name in (*SMALL, "model.safetensors"):
        hf_hub_download(NAME, name)
    assert load(NAME)[0].pooler.method == "mean"


@pytest.mark.parametrize("inner", ["", "lora/"])
@pytest.mark.parametrize("formats", [["safetensors", "bin"], ["bin"]])
def test_only_an_adapters_own_files_are_fetched(hub, single, inner, formats):
    names = [f"{inner}adapter_config.json", *(f"{inner}adapter_model.{each}" for each in formats)]
    (single / inner).mkdir(exist_ok=True)
    for name in names:
        (single / name).write_text(name)
    hub.publish(single)
    config = Config(revision="the-models-own")
    folder = find_adapter(f"{NAME}/{inner}", config, Progress())
    assert hub.downloads() == names[:2]
    assert (folder / "adapter_config.json").read_text() == names[0]
    assert find_adapter(f"{NAME}/{inner}", config, Progress()) == folder
    assert find_adapter(str(single), config, Progress()) == single
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (NAME, "Did you mean acme/tiny/lora"),
        (f"{NAME}/lora", "has neither"),
        ("acme/other", "neither a folder nor a model on the Hub"),
        ("./adapters/sql", "not a Hub name"),
        ("sql", "not a Hub name"),
    ],
)
def test_an_adapter_that_is_not_there(hub, single, monkeypatch, source, words):
    (single / "lora").mkdir()
    (single / "lora/adapter_config.json").write_text("{}")
    hub.publish(single)
    monkeypatch.chdir(single)
    with pytest.raises(ConfigError, match=f"no adapter at {single / source}.*{words}"):
        find_adapter(source, Config(), Progress())
    assert hub.downloads() == []


def test_a_file_beside_the_single_one_is_fetched_as_the_index_says(hub, single):
    move_out(single, "lm_head", "model_head.safetensors", indexed=True)
    hub.publish(single)
    assert load(NAME)[1]["lm_head.weight"].file.endswith("/model_head.safetensors")


def test_a_cache_that_lacks_only_the_index_starts_offline(hub, single, monkeypatch):
    write(single, read(single) | {"mtp.fc.weight": torch.ones(1)})
    move_out(single, "mtp", "model_mtp.safetensors", indexed=True)
    hub.publish(single)
    checkpoint, index = load(NAME)
    assert weight_files(checkpoint.folder) == ["model.safetensors", "model.safetensors.index.json"]
    (checkpoint.folder / "model.safetensors.index.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load(NAME)[1] == index
