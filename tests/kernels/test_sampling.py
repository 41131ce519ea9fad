import numpy as np
import pytest
import torch

from aioinfer.kernels.triton.cutoff import find_cutoffs
from aioinfer.specs.messages import SamplingParams
from tests.kernels import naive
from tests.kernels.backends import DEVICE, backend_fixture, on

backend = backend_fixture("reference", "native", "sm_90-float32")

GREEDY = [SamplingParams(temperature=0), SamplingParams(temperature=0, top_k=5)]
RANDOM = [SamplingParams(), SamplingParams(temperature=1e-5), SamplingParams(temperature=2)]
FILTERED = [
    SamplingParams(top_k=1),
    SamplingParams(top_k=3, temperature=50),
    SamplingParams(top_k=200, temperature=50),
    SamplingParams(top_k=10**6),
    SamplingParams(top_p=0.9),
    SamplingParams(top_p=0.3, temperature=20),
    SamplingParams(top_p=1e-9),
    SamplingParams(top_p=0.5, temperature=1e-5),
    SamplingParams(min_p=0.2, temperature=3),
    SamplingParams(min_p=1),
    SamplingParams(top_k=4, top_p=0.6, temperature=5),
    SamplingParams(top_p=0.7, min_p=0.05, temperature=2),
    SamplingParams(top_k=40, top_p=0.8, min_p=0.1, temperature=4),
]
MIXES = pytest.mark.parametrize(
    "lines",
    [GREEDY, GREEDY + RANDOM, GREEDY + RANDOM + FILTERED],
    ids=["greedy", "random", "filtered"],
)


@MIXES
@pytest.mark.parametrize("vocabulary", [7, 259, 4500])
def test_draws_the_naive_token(kernels, cases, lines, vocabulary):
    logits, draw = 3 * cases.normal(len(lines), vocabulary), cases.sampling_metadata(lines)
    before = logits.clone()
    tokens = kernels.sample(logits, draw)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == naive.sample(before, draw, lines)
    assert torch.equal(logits, before)


@on("reference", "native", "sm_90-float32", "sm_80-float32", "sm_100-float32")
def test_a_real_vocabulary(kernels, cases):
    lines = [SamplingParams(temperature=0.7, top_k=20, top_p=0.8)]
    logits, draw = 3 * cases.normal(1, 151_936), cases.sampling_metadata(lines)
    assert kernels.sample(logits, draw).tolist() == naive.sample(logits, draw, lines)


@on("sm_90-float32")
@pytest.mark.parametrize("kind", ["smooth", "ties", "masked"])
def test_the_search_keeps_exactly_the_survivors(cases, kind):
    logits = 3 * cases.normal(len(FILTERED), 4096)
    if kind == "ties":
        logits = logits.round()
    if kind == "masked":
        logits[:, 9:] = -torch.inf
        logits[:, 100] = -1e30
    peaks = logits.view(len(FILTERED), 32, 4, 32).amax((1, 3))
    cutoffs = find_cutoffs(logits, peaks, cases.sampling_metadata(FILTERED)).cpu()
    for line, cutoff, how in zip(logits.cpu(), cutoffs, FILTERED, strict=True):
        possible = line.isfinite().numpy()
        kept = (line * torch.tensor(how.temperature).reciprocal() >= cutoff).numpy()
        assert np.array_equal(kept & possible, naive.survivors(line, how) & possible), how


def test_the_first_of_equal_logits_is_the_greedy_one(kernels, cases):
    logits = torch.zeros(2, 3000, device=DEVICE)
    logits[0, [2999, 96, 40]] = 1
    assert kernels.sample(logits, cases.sampling_metadata(GREEDY)).tolist() == [40, 0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("step", [1, 3])
@MIXES
def test_any_logits_give_valid_ids(kernels, cases, lines, value, step):
    logits = cases.normal(len(lines), 50)
    logits[:, ::step] = value
    assert all(
        0 <= token < 50 for token in kernels.sample(logits, cases.sampling_metadata(lines)).tolist()
    )


@on("reference")
def test_draws_follow_the_filtered_distribution(kernels, cases):
    """Triton's kernel draws the same tokens, and is too slow to draw so many when emulated."""
    how, draws = SamplingParams(temperature=1.5, top_p=0.9), 40_000
    logits = 2 * cases.normal(1, 12)
    tokens = kernels.sample(logits.expand(draws, -1), cases.sampling_metadata([how] * draws))
    wanted = np.exp(naive.exact(logits[0]).numpy() / 1.5) * naive.survivors(logits[0], how)
    wanted /= wanted.sum()
    found = np.bincount(tokens.cpu(), minlength=12) / draws
    assert (abs(found - wanted) <= 4 * np.sqrt(wanted / draws)).all()
