"""Real servers that are stopped, killed and started again over one folder."""

import json

import pytest

from tests.actors.hosts.network import SECRET
from tests.context_parallel.test_parity import WIDE_MARGINS, make
from tests.lifecycle.test_restarts import await_recovery
from tests.models.hybrid.making import make_hybrid
from tests.models.test_parity import random_prompts
from tests.multimodal.making import SeeingModel, picture, user
from tests.servers import Server, free_port, wait_for
from tests.tiny import make_checkpoint
from tests.training.making import assert_made_by, make_versions

PATIENT = "--dtype=float32", "--kv-offloading-timeout=600", "--shutdown-timeout=600"
SMALL = "--kv-cache-memory-bytes=4M", "--kv-offloading-dir-size=0.1"


def start(folder, *flags):
    return Server(folder / "model", *PATIENT, *SMALL, "--kv-offloading-dir", folder / "kv", *flags)


def stop(server):
    server.process.terminate()
    assert server.wait(600) == 0


def complete(server, model, prompt, headers=None, name=None):
    """Check a reply against transformers. Return its tokens, and how many were cached."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 0}
    status, reply = server.call(
        "/v1/completions", body | {"return_token_ids": True, "model": name}, headers=headers
    )
    assert status == 200, reply
    [choice] = reply["choices"]
    assert_made_by(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return choice["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_hybrid_goes_on_after_a_restart_and_only_for_the_same_key(tmp_path):
    model = make_hybrid(tmp_path / "model", "qwen3.5")
    [prompt] = random_prompts(150)
    ours, theirs = ({"Authorization": f"Bearer {key}"} for key in ("ours", "theirs"))
    with start(tmp_path, "--api-key", "ours", "theirs") as server:
        reply, _ = complete(server.ready(), model, prompt, ours)
        stop(server)

    # vLLM's flag for the same folder, and the keys in another order.
    tier = {"type": "fs", "root_dir": str(tmp_path / "kv"), "n_read_threads": 32}
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 1e7,
        "secondary_tiers": [tier],
    }
    transfer = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    flags = "--kv-transfer-config", json.dumps(transfer), "--api-key", "theirs", "ours"
    with Server(tmp_path / "model", *PATIENT, *SMALL, *flags) as server:
        server.ready()
        next_turn = [*prompt, *reply, 1, 2, 3]
        computed, cached = complete(server, model, next_turn, theirs)
        assert cached == 0
        assert complete(server, model, next_turn, ours) == (computed, 160)
        assert complete(server, model, prompt, ours) == (reply, 144)
        assert server.metric("aioinfer:kv_disk_blocks_read_total") == 12  # with two snapshots


def test_an_image_prompt_hits_after_a_kill_and_another_image_does_not(tmp_path):
    model = SeeingModel(tmp_path / "model", "qwen3-vl")

    def ask(image):
        message = user(image, "What does this picture show, and who made it?")
        body = {"messages": [message], "temperature": 0, "max_tokens": 8, "ignore_eos": True}
        body |= {"return_token_ids": True, "logprobs": True}
        status, reply = server.call("/v1/chat/completions", body)
        assert status == 200, reply
        prompt, [choice] = reply["prompt_token_ids"], reply["choices"]
        tokens = choice["token_ids"]
        expected = model.logprobs(prompt + tokens[:-1], [image])[-8:][range(8), tokens]
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected.tolist(), abs=2e-3)
        return tokens, len(prompt), reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with start(tmp_path) as server:
        server.ready()
        tokens, length, _ = ask(picture(48, 40))
        written = "aioinfer:kv_disk_blocks_written_total"
        wait_for(lambda: server.metric(written) >= length // 16, 600)
    with start(tmp_path) as server:
        server.ready()
        assert ask(picture(48, 40, seed=1))[2] == 0
        assert ask(picture(48, 40)) == (tokens, length, (length - 1) // 16 * 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "other_layout"),
    [
        ("deepseek-v3.2", ["-tp=2", "-dcp=2"], ["-tp=2", "--block-size=32"]),  # equally long blocks
        ("hybrid", ["-pp=2"], []),
    ],
)
def test_each_rank_has_its_records_and_they_outlive_a_worker(
    tmp_path, family, layout, other_layout
):
    folder = tmp_path / "model"
    is_hybrid = family == "hybrid"
    model = make_hybrid(folder, "qwen3.5") if is_hybrid else make(folder, family, **WIDE_MARGINS)
    [prompt] = random_prompts(140)
    with start(tmp_path, *layout, "--max-restarts=1") as server:
        reply, _ = complete(server.ready(), model, prompt)
        stop(server)
    with start(tmp_path, *layout, "--max-restarts=1") as server:
        assert complete(server.ready(), model, prompt) == (reply, 128)
        server.worker(1).kill()
        await_recovery(server, 1)
        assert complete(server, model, prompt) == (reply, 128)
    with start(tmp_path, *other_layout) as server:
        assert complete(server.ready(), model, prompt) == (reply, 0)


@pytest.mark.slow
def test_replicas_share_the_folder(tmp_path, tiny):
    (tmp_path / "model").symlink_to(tiny.folder)
    prompts = random_prompts(100, 101)
    first, second = ({"X-data-parallel-rank": rank} for rank in "01")
    with start(tmp_path, "-dp=2") as server:
        reply, _ = complete(server.ready(), tiny, prompts[0], first)
        wait_for(lambda: server.metric("aioinfer:kv_disk_blocks_written_total") == 7, 600)
        assert complete(server, tiny, prompts[0], second) == (reply, 96)
        complete(server, tiny, prompts[1], second)
        stop(server)
    with start(tmp_path) as server:
        assert complete(server.ready(), tiny, prompts[1])[1] == 96


@pytest.mark.slow
def test_two_models_of_one_shape_share_a_process_and_a_folder(tmp_path):
    models = dict(zip(("old", "new"), make_versions(tmp_path), strict=True))
    entries = [{"model": str(x.folder), "served-model-name": name} for name, x in models.items()]
    entries[1]["on-demand"] = True
    (tmp_path / "models.yaml").write_text(json.dumps({"models": entries}))
    [prompt] = random_prompts(100)
    flags = "--max-model-len=256", "--kv-offloading-dir", tmp_path / "kv"
    for cached in 0, 96:
        with Server("--config", tmp_path / "models.yaml", *PATIENT, *SMALL, *flags) as server:
            server.ready()
            for name, model in models.items():
                assert complete(server, model, prompt, name=name)[1] == cached
            stop(server)


@pytest.mark.slow
def test_each_host_has_its_own_folder_also_with_a_draft_model(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    make_checkpoint(tmp_path / "drafter", num_hidden_layers=1)
    speculation = json.dumps({"model": str(tmp_path / "drafter"), "num_speculative_tokens": 2})
    [prompt] = random_prompts(100)

    def host(number):
        flags = "-tp=2", "--nnodes=2", f"--master-port={port}", f"--node-rank={number}"
        flags += "--kv-offloading-dir", tmp_path / f"kv{number}", "-sc", speculation
        return Server(tmp_path / "model", *PATIENT, *SMALL, *flags, env=SECRET)

    for cached in 0, 96:
        port = free_port()
        with host(0) as first, host(1):
            assert complete(first.ready(), model, prompt)[1] == cached
            stop(first)
    assert [len(list(tmp_path.glob(f"kv{number}/*/??/*"))) for number in range(2)] == [7, 7]
