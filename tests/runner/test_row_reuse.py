"""Seeded traffic on a real runner with few rows and pages: nothing outlives its sequence."""

import random
from collections import deque

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from aioinfer.specs.messages import SamplingParams
from tests.runner.test_non_finite import POISON, make_model, run, sequence_of, spoil
from tests.speculation.driving import Driver, prompts_of
from tests.tiny import make_checkpoint

HOT = SamplingParams(temperature=6, biases={POISON: -1000})  # the shared noise makes drafts right
SAMPLINGS = [
    HOT,
    replace(HOT, top_k=40, logprobs=2),
    replace(HOT, frequency_penalty=2, repetition_penalty=1.5),
    SamplingParams(allowed_bits=b"\xf0\x0f", temperature=6),
]


def make_requests():
    requests = []
    for number, prompt in enumerate(prompts_of(17, 22, 26, 31)):
        requests += [
            (prompt, 9, {"sampling": SAMPLINGS[number], "noise_key": 2**63 + number}),
            (prompt[::-1], 0, {"pooling": "last"}),
            (prompt[:9], 0, {"pooling": "mean", "reads_cache": False}),
        ]
    return [*requests, ([*requests[0][0], POISON], 3, {})]


def new_sequence(request):
    prompt, new_tokens, options = request
    return sequence_of(prompt, new_tokens, **options)


@pytest.mark.parametrize(
    ("name", "kilobytes"), [("llama2", 160), ("gemma3", 100), ("qwen3.5", 200)]
)
def test_replies_and_embeddings_are_those_of_a_quiet_runner(tmp_path, name, kilobytes):
    make_model(target := tmp_path / "target", name)
    make_checkpoint(drafter := tmp_path / "drafter", num_hidden_layers=1)
    spoil(target)
    requests = make_requests()
    quiet, answers = Driver(target), [new_sequence(each) for each in requests]
    for number, answer in enumerate(answers):
        answer.cache_key = b"%d" % number
        run(quiet, [answer])

    def start():
        sizes = {"kv_cache_memory_bytes": kilobytes << 10, "kv_offloading_size": 0.002}
        return Driver(target, {"model": str(drafter)}, max_model_len=48, **sizes)

    driver, rng, pending, asked, failed = start(), random.Random(0), deque(), [], []
    scheduler = driver.scheduler
    for turn in range(240):
        if turn < 190 and len(scheduler.waiting) < 2:
            number = rng.randrange(len(requests))
            asked.append((new_sequence(requests[number]), answers[number]))
            scheduler.add(asked[-1][0])
        if rng.random() < 0.03 and scheduler.running:
            scheduler.finish(rng.choice(scheduler.running), "abort")
        if turn == 100:
            driver.runner = start().runner
            pending.clear()
            scheduler.restart()
        while len(pending) < 2 and (step := scheduler.schedule()):
            driver.runner.forward(step, lambda id, _: np.array(driver._prompts[id], np.int32))
            pending.append(driver.runner.sample(step))
        if pending:
            failed += scheduler.confirm(pending.popleft().wait())

    assert not scheduler.running and failed and all(POISON in each.tokens for each in failed)
    for found, right in (pair for pair in asked if pair[0].finish_reason != "abort"):
        assert (found.tokens, found.finish_reason) == (right.tokens, right.finish_reason)
        assert found.logprobs.keys() == right.logprobs.keys()
        vectors = (torch.tensor(np.frombuffer(x.vector, np.float32)) for x in (found, right))
        torch.testing.assert_close(*vectors, atol=1e-4, rtol=0)
    assert min(driver.stats.accepted_tokens, driver.stats.loaded_blocks) > 10


def test_a_row_keeps_no_token_that_could_be_tried_as_the_next_owners_draft(tiny):
    driver = Driver(tiny.folder, {"method": "ngram"}, max_num_seqs=1)
    run(driver, [sequence_of([77] * 40, 1)], [sequence_of([1, 2], 1)])
    assert (driver.runner._states.tokens[0, 12:] == 0).all()
