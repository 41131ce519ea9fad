"""A learned drafter's cache comes back with its model's: from the host, and after a restart."""

import json

import pytest

from tests.lifecycle.test_restarts import LONG, TEXT, assert_same, await_recovery, replies
from tests.models.hybrid.making import make_hybrid
from tests.models.test_parity import random_prompts
from tests.servers import Server
from tests.speculation.making import WindowedBlocks, make_eagle_target, make_mtp, write_eagle
from tests.speculation.test_serving import drafts_of

pytestmark = pytest.mark.slow

FLAGS = "--dtype float32 --kv-offloading-size 0.05 --max-restarts 1 --max-model-len 256"
HOT = {"temperature": 20, "max_tokens": 20, "ignore_eos": True}  # so that drafts are often right


@pytest.mark.parametrize(
    ("method", "ranks"), [("mtp", "-pp 2"), ("eagle3", "-tp 2"), ("dflash", "-tp 2")]
)
def test_drafts_go_on_from_offloaded_blocks_and_after_a_restart(tmp_path, method, ranks):
    target, how = tmp_path / "target", {"method": method}
    if method == "mtp":
        make_mtp(target, "qwen3.5")
    elif method == "dflash":
        WindowedBlocks(tmp_path, make_hybrid(target, "qwen3.5"))
        how["model"] = str(tmp_path)
    else:
        make_eagle_target(target)
        write_eagle(tmp_path, "qwen3")
        how["model"] = str(tmp_path)
    prompts = random_prompts(*range(150, 162))
    flags = *FLAGS.split(), *ranks.split(), "-sc", json.dumps(how)

    def ask_all():
        answers = [server.complete(x, seed=seed, **HOT) for seed, x in enumerate(prompts)]
        return [each["choices"][0]["token_ids"] for each in answers]

    with Server(target, *flags, "--kv-cache-memory-bytes", 600_000) as server:
        server.ready()
        computed = ask_all()
        _, right = drafts_of(server)
        assert ask_all() == computed
        assert server.metric("aioinfer:kv_blocks_loaded_total") >= 60
        assert drafts_of(server)[1] > 1.5 * right > 40

        requests = [(TEXT, LONG | {"prompt": prompts[0], "temperature": 20, "max_tokens": 100})]
        unharmed = replies(server, requests)
        assert_same(replies(server, requests, server.worker(1).kill), unharmed)
        await_recovery(server, 1)
        _, before = drafts_of(server)
        assert ask_all() == computed
        assert drafts_of(server)[1] > before + right / 2
        server.await_idle()
