"""What a served model says, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import reference
from tests.servers import Server
from tests.tiny import BOS, make_checkpoint


def test_greedy_tokens_among_many_requests(server, tiny):
    prompts = [[n, *range(n % 7 * 20)] for n in range(40)]
    before = server.tokens(prompts[:3], max_tokens=8)
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda prompt: server.tokens(prompt, max_tokens=8)[0], prompts))
    assert replies == [reference.greedy(tiny, prompt, 8) for prompt in prompts]
    assert before == replies[:3]


def test_interpreted_triton_kernels_give_the_same_tokens(server, tiny):
    flags = ["--kernels", "triton", "--dtype", "float32", "--max-num-batched-tokens", 16]
    prompts = [list(range(21)), [7, 8]]
    seeded = {"max_tokens": 3, "temperature": 1.5, "top_p": 0.9, "top_k": 50, "seed": 1}
    with Server(tiny.folder, *flags, "--max-model-len", 64) as triton:
        triton.ready()
        expected = [reference.greedy(tiny, prompt, 3) for prompt in prompts]
        assert triton.tokens(prompts, max_tokens=3) == expected
        assert triton.tokens(prompts, **seeded) == server.tokens(prompts, **seeded)
        assert "interpreter" in triton.log


def test_a_seed_repeats_alone_and_among_others(server):
    seeded = {"temperature": 1, "seed": 5, "n": 3, "max_tokens": 24}
    alone = server.tokens("seed", **seeded)
    assert len({tuple(choice) for choice in alone}) == 3
    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(server.tokens, "seed", temperature=1, max_tokens=200) for _ in "1234"]
        assert server.tokens("seed", **seeded) == alone
    assert len({tuple(other.result()[0]) for other in others}) == 4
    assert server.tokens("seed", **seeded | {"seed": 6}) != alone


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_filters_reach_the_sampler(server, only_the_best):
    assert server.tokens("x", temperature=2, **only_the_best) == server.tokens("x")


def test_one_bos_for_text_and_chat_and_none_for_ids(server):
    assert server.complete("hi")["choices"][0]["prompt_token_ids"] == [BOS, *b"hi"]
    assert server.complete([1, 2])["choices"][0]["prompt_token_ids"] == [1, 2]
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    _, reply = server.call("/v1/chat/completions", chat | {"return_token_ids": True})
    assert reply["prompt_token_ids"] == [BOS, *b"[user]hi\n[assistant]"]


def test_usage_counts_cached_tokens(server):
    prompt = [*range(100, 150)]
    first, second = (server.complete(prompt, max_tokens=3, n=2, ignore_eos=True) for _ in "12")
    assert first["usage"] == {
        "prompt_tokens": 50,
        "completion_tokens": 6,
        "total_tokens": 56,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert second["usage"]["prompt_tokens_details"] == {"cached_tokens": 48}
    assert first["choices"] == second["choices"]


def test_the_length_is_the_longest_that_fits(server):
    _, models = server.call("/v1/models")
    assert [card["max_model_len"] for card in models["data"]] == [2048, 2048]
    assert "2048 tokens, the longest that fits" in server.log
    [choice] = server.complete([1] * 2040, max_tokens=None, ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (8, "length")


def test_generation_config_supplies_stop_tokens_and_defaults(tmp_path):
    model = make_checkpoint(tmp_path)
    tokens = reference.greedy(model, [1, 2], 6)
    (tmp_path / "generation_config.json").write_text(
        f'{{"eos_token_id": [0, {tokens[2]}], "temperature": 5.0, "top_k": 1}}'
    )
    with Server(tmp_path, "--dtype", "float32") as server:
        [choice] = server.ready().complete([1, 2], temperature=None)["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:3], "stop")
        assert server.tokens([1, 2], max_tokens=6) == [tokens]


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny.folder / "config.json").read_bytes())
    with Server(tmp_path, "--load-format", "dummy") as server:
        assert len(server.ready().tokens("hello", max_tokens=5)[0]) == 5
