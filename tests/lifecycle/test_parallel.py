"""Several ranks, as real processes over gloo."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from tests import reference
from tests.http.completions.test_sampling import expected
from tests.servers import Server, is_gone, wait_for
from tests.tiny import make_checkpoint

PROMPTS = [[n, *range(n * 9)] for n in range(8)]
SEEDED = {"temperature": 1.2, "top_p": 0.9, "seed": 3, "max_tokens": 16}
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -1.5}
FLAGS = ["--dtype", "float32", "--max-num-batched-tokens", 24, "--block-size", 4]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Nothing in it divides evenly. With what one rank makes of it."""
    folder = tmp_path_factory.mktemp("awkward")
    model = make_checkpoint(
        folder,
        num_hidden_layers=5,
        num_attention_heads=8,
        head_dim=8,
        intermediate_size=100,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    )
    with Server(folder, *FLAGS) as one:
        sampled = one.ready().tokens(PROMPTS, **SEEDED)
    model.folder = folder
    return model, [reference.greedy(model, prompt, 16) for prompt in PROMPTS], sampled


def assert_penalties_and_logprobs(server, model):
    """Penalties read a row's tokens, and logprobs the whole vocabulary, which no rank holds."""
    how = {"echo": True, "logprobs": 2, "return_tokens_as_token_ids": True, "ignore_eos": True}
    choices = server.complete(PROMPTS[:5], max_tokens=10, **how, **PENALTIES)["choices"]
    for prompt, choice in zip(PROMPTS[:5], choices, strict=True):
        assert choice["token_ids"] == expected(model, prompt, 10, **PENALTIES)
        tokens = prompt + choice["token_ids"]
        truth, ours = reference.logprobs(model, tokens)[:-1], choice["logprobs"]
        own = truth[torch.arange(len(truth)), tokens[1:]]
        assert ours["token_logprobs"][1:] == pytest.approx(own.tolist(), abs=1e-3)
        for top, line in zip(ours["top_logprobs"][1:], truth, strict=True):
            for token in line.topk(2).indices:
                assert top[f"token_id:{token}"] == pytest.approx(line[token].item(), abs=1e-3)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (3, 1), (1, 4), (2, 2)])
def test_several_ranks_give_one_ranks_tokens(awkward, tp, pp):
    model, greedy, sampled = awkward
    pool = ["--kv-cache-memory-bytes", 96 * 2 * -(-5 // pp) * -(-2 // tp) * 8 * 4]  # 96 tokens
    with Server(model.folder, "-tp", tp, "-pp", pp, *FLAGS, *pool) as server:
        server.ready()
        assert "KV cache of 96 tokens" in server.log
        with ThreadPoolExecutor() as threads:
            drawn = threads.submit(server.tokens, PROMPTS, **SEEDED)
            assert server.tokens(PROMPTS, max_tokens=16) == greedy
        assert drawn.result() == sampled
        assert_penalties_and_logprobs(server, model)

        workers = server.descendants()
        assert len(workers) == tp * pp - 1
        for process in [psutil.Process(server.pid), *workers]:
            listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            assert all(address.ip in ("127.0.0.1", "::1") for address in listening)
            assert any(at.port == server.port for at in listening) == (process not in workers)
            assert "/dev/shm/aioinfer-" in Path(f"/proc/{process.pid}/maps").read_text()
        server.process.terminate()
        assert server.wait() == 0
        assert all(map(is_gone, workers))
        assert "Traceback" not in server.log


def test_the_real_models_three_kv_heads_on_two_ranks(real_model, real_tokenizer):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prompts = real_tokenizer(["The capital of France is", "def add(a, b):"]).input_ids
    with Server("-tp", 2, "--dtype", "float32") as server:
        tokens = server.ready().tokens(prompts, max_tokens=12)
    assert tokens == [reference.greedy(model, prompt, 12) for prompt in prompts]


def test_eight_ranks_have_no_tracker_and_leave_nothing_after_sigkill(awkward):
    model, greedy, _ = awkward
    with Server(model.folder, "-tp", 8, *FLAGS) as server:
        assert server.ready().tokens(PROMPTS[1], max_tokens=4) == [greedy[1][:4]]
        workers = server.descendants()
        assert len(workers) == 7
        wait_for(lambda: not list(Path("/dev/shm").glob("aioinfer*")), 10, "no name in /dev/shm")
        server.process.kill()
        wait_for(lambda: all(map(is_gone, workers)), what="every rank to go")
        assert "Traceback" not in server.log and "tracker" not in server.log


def test_idling_is_healthy_and_costs_no_processor_time(tiny):
    with Server(tiny.folder, "-tp", 2, "--step-timeout", 5) as server:
        before = server.ready().tokens("a")
        time.sleep(0.5)
        ranks = [psutil.Process(server.pid), server.worker(1)]
        used = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(10)
        for rank, earlier in zip(ranks, used, strict=True):
            assert sum(rank.cpu_times()[:2]) - earlier < 0.1
        assert server.call("/health")[0] == 200
        assert server.tokens("a") == before
