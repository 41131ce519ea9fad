"""Whatever a server does to a sequence, its recurrent state stays the one that transformers has."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from tests import reference
from tests.models.hybrid.making import HYBRIDS, ODD_HYBRIDS, make_hybrid
from tests.models.lora.making import make_adapter
from tests.models.test_parity import random_prompts
from tests.servers import Server

BLOCK = 16
NGRAM = ["--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}']
FEW = {"allowed_token_ids": [65, 66, 67]}  # so that a random model repeats itself


class Checked:
    """Holds every token's log-probability against the reference's."""

    def __init__(self, server, model):
        self.server, self.model = server, model

    def complete(self, prompt, max_tokens=4, **fields):
        """Return each choice's tokens, and how many of the prompt's were cached."""
        fields = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0} | fields
        reply = self.server.complete(prompt, **fields)
        for choice in reply["choices"]:
            tokens = choice["token_ids"]
            lines = reference.logprobs(self.model, prompt + tokens)[len(prompt) - 1 : -1]
            expected = lines[range(len(tokens)), tokens].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [choice["token_ids"] for choice in reply["choices"]], cached


@contextmanager
def serving(model, *flags, **options):
    with Server(model.folder, "--dtype", "float32", *flags, **options) as server:
        yield Checked(server.ready(), model)
        server.await_idle()


def saved(folder, name):
    # With all four experts chosen, no near tie between two can decide a test.
    model = make_hybrid(folder, name, **({"num_experts_per_tok": 4} if name == "lfm2-moe" else {}))
    model.folder = folder
    return model


@pytest.fixture(scope="module", params=["qwen3.5", "nemotron-3"])
def model(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(scope="module")
def plain(model):
    with serving(model) as checked:
        yield checked


def test_a_third_prompt_reuses_what_two_have_shared(plain):
    shared, *ends = random_prompts(560, 40, 50, 60)
    first, _, third = (plain.complete(shared + end)[1] for end in ends)
    assert (first, third) == (0, 560)


def test_each_turn_reuses_the_one_before(plain):
    history = [1]
    for turn, question in enumerate(random_prompts(50, 21, 9)):
        [answer], cached = plain.complete(history + question, 37)
        assert cached >= (len(history) - 1) // BLOCK * BLOCK >= 80 * turn - 16
        history += question + answer


def test_a_turn_that_drops_the_reasoning_reuses_the_prompt_before(plain):
    """Qwen's template ends a prompt with `<think>`, which later prompts leave out."""
    tokenizer = AutoTokenizer.from_pretrained(plain.model.folder)
    first = tokenizer.encode("[user]" + "Why? " * 9 + "[assistant]")
    plain.complete(first + tokenizer.encode("<think>\n")[1:], 20)
    assert plain.complete(first + tokenizer.encode("So. [user]Oh?")[1:])[1] == 48 < len(first) < 64


@pytest.mark.parametrize("length", [5, 32, 33, 70])
def test_choices_go_their_own_ways(plain, length):
    choices, _ = plain.complete([2, *range(length - 1)], 20, n=3, temperature=1, seed=length)
    assert len(set(map(tuple, choices))) == 3


@pytest.mark.parametrize("end", [31, 32, 33])
def test_a_stop_that_is_seen_a_step_late_leaves_no_wrong_state(plain, end):
    """The reply has `end` tokens with its prompt, so the step too many ends near a block's end."""
    prompt = [end, *range(25)]
    bias = {"logit_bias": {65: 100}}
    [reply], _ = plain.complete(prompt, 30, stop="A" * (end - len(prompt)), **bias)
    assert len(prompt + reply) == end
    for other in [*reply[:-1], 66, 67, 68], [*reply, 66, 67, 68], [*reply, 65, 65, 66]:
        assert plain.complete(prompt + other)[1] >= BLOCK


def check_crowd(checked, length):
    """Requests at once, with drafts, choices and stops. Then each one's next turn."""
    requests = [FEW, FEW | {"temperature": 0.7, "seed": 1, "n": 2}, FEW | {"stop": "CAB"}, {}]

    def converse(number):
        prompt = [number, *b"ABCABCAAB"]
        choices, _ = checked.complete(prompt, length, **requests[number])
        checked.complete([*prompt, *choices[-1], 66, 66], 8, **FEW)

    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(converse, range(len(requests))))
    tried, right = (
        checked.server.metric(f"vllm:spec_decode_num_{kind}_tokens_total")
        for kind in ("draft", "accepted")
    )
    assert 10 < right < tried


def test_drafts_and_preemption(model):
    pool = {"qwen3_5_text": "160K", "nemotron_h": "96K"}[model.config.model_type]
    with serving(model, "--block-size", 4, "--kv-cache-memory-bytes", pool, *NGRAM) as checked:
        check_crowd(checked, 90)
        assert checked.server.metric("vllm:num_preemptions_total")


def targets_of(model):
    """All that PEFT will adapt. It refuses Mamba's `out_proj`, and takes any MLP for experts."""
    linears = (name for name, module in model.named_modules() if hasattr(module, "in_features"))
    names = {name.rpartition(".")[2] for name in linears if "proj" in name}
    if model.config.model_type == "lfm2":
        names |= {"w1", "w2", "w3"}
    if model.config.model_type == "nemotron_h":
        names.remove("out_proj")
    if hasattr(model.config, "moe_intermediate_size"):
        names -= {"gate_proj", "up_proj", "down_proj"}
    return sorted(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, "-tp 2 -pp 2") for name in HYBRIDS),  # Qwen's first stage has no attention
        *((name, "-tp 2") for name in ODD_HYBRIDS),
    ],
)
def test_several_ranks_with_drafts_and_an_adapter(name, ranks, tmp_path):
    model = saved(tmp_path / "base", name)
    adapted = make_adapter(model, tmp_path / "a", target_modules=targets_of(model))
    flags = [*ranks.split(), "--max-num-batched-tokens", 24, "--block-size", 4, *NGRAM]
    with serving(model, *flags, "--lora-modules", f"a={tmp_path / 'a'}") as checked:
        check_crowd(checked, 30)
        [prompt] = random_prompts(50)
        assert [checked.complete(prompt)[1] for _ in range(2)] == [0, 48]
        assert Checked(checked.server, adapted).complete(prompt, model="a")[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in HYBRIDS if x in ("qwen3.8-moe", "nemotron-3", "lfm3")])
def test_served_with_tritons_kernels(name, tmp_path):
    flags = ["--kernels", "triton", "--max-num-batched-tokens", 24, "--max-num-seqs", 2]
    with serving(saved(tmp_path, name), *flags, emulate=90) as checked:
        [prompt] = random_prompts(40)
        assert [checked.complete(prompt, 3)[1] for _ in range(2)] == [0, 32]
