"""Real servers with -dcp, beside the features that only a whole server has."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import reference
from tests.cli.test_doctor import doctor
from tests.context_parallel.test_parity import WIDE_MARGINS, make
from tests.lifecycle.test_restarts import await_recovery
from tests.models.lora.making import make_adapter
from tests.models.test_parity import random_prompts
from tests.multimodal.making import SeeingModel
from tests.multimodal.test_families import FLAGS, TALL, WIDE, ask, chunks_for
from tests.servers import Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.slow

TWO = "--dtype", "float32", "-tp", 2, "-dcp", 2


def complete(server, model, prompt, headers=None, /, **fields):
    """Check a reply against transformers, and return how many tokens were cached."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": 0}
    body |= {"return_token_ids": True, **fields}
    status, reply = server.call("/v1/completions", body, headers=headers)
    assert status == 200, reply
    [choice] = reply["choices"]
    best = reference.logprobs(model, prompt + choice["token_ids"][:-1])[-5:].max(1)
    assert choice["token_ids"] == best.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_stages_adapters_and_a_restart(tmp_path):
    """GLM-5's layer 2 uses a selection that was merged on the stage before."""
    base = make(tmp_path / "base", "glm5")
    targets = r".*self_attn\.(q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj|indexer\.w.*)"
    models = {"base": base, "a": make_adapter(base, tmp_path / "a", target_modules=targets)}
    flags = "-pp=2", "--max-restarts=1", "--max-num-batched-tokens=24", "--served-model-name=base"
    [prompt] = random_prompts(41)

    def check(name):
        return complete(server, models[name], prompt, model=name)

    with Server(tmp_path / "base", *TWO, *flags, "--lora-modules", f"a={tmp_path}/a") as server:
        server.ready()
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(check, models)) == [0, 0]
        assert check("a") == 32
        server.worker(1).kill()
        await_recovery(server, 1)
        assert [check("a"), check("a")] == [0, 32]


def test_shards_and_a_drafters_whole_cache_come_back_from_the_host(tmp_path):
    model = make(tmp_path / "target", "deepseek-v3.2", **WIDE_MARGINS)
    make_checkpoint(tmp_path / "drafter")
    speculation = json.dumps({"model": str(tmp_path / "drafter"), "num_speculative_tokens": 2})
    sizes = "--kv-cache-memory-bytes", 200_000, "--kv-offloading-size", 0.02
    prompts = random_prompts(*range(150, 154))
    with Server(tmp_path / "target", *TWO, *sizes, "--speculative-config", speculation) as server:
        server.ready()
        assert [complete(server, model, each) for each in prompts * 2] == [0] * 4 + [128] * 4
        assert server.metric("aioinfer:kv_blocks_loaded_total") >= 8


def test_each_replica_shares_out_its_own_cache(tmp_path):
    model = make(tmp_path, "deepseek-v3.2", **WIDE_MARGINS)
    [prompt] = random_prompts(150)

    def check(replica):
        return complete(server, model, prompt, {"X-data-parallel-rank": replica})

    with Server(tmp_path, *TWO, "-dp", 2, "--kv-cache-memory-bytes=4M") as server:
        server.ready()
        with ThreadPoolExecutor() as pool:
            assert [list(pool.map(check, "01")) for _ in range(2)] == [[0, 0], [128, 128]]


def test_an_image_whose_tokens_attend_to_each_other(tmp_path):
    model = SeeingModel(tmp_path, "gemma3")
    with Server(tmp_path, *FLAGS, *chunks_for("gemma3"), "-tp", 4, "-dcp", 2) as server:
        assert ask(server.ready(), model, [WIDE, TALL], count=2)[0] == 0
        assert ask(server, model, [WIDE, TALL], count=2)[0] > 0


def test_doctor_suggests_it_and_tries_it(tmp_path):
    make(tmp_path, "deepseek-v3")
    assert "With -dcp 2 they share it out" in " ".join(doctor(tmp_path, "-tp", 2).stdout.split())
    tried = doctor(tmp_path, *TWO)
    assert tried.returncode == 0 and "With -dcp" not in tried.stdout
