import random

import pytest
import torch

from aioinfer.specs.messages import Speculation
from tests.kernels.backends import COMPILED, DEVICE, backend_fixture

backend = backend_fixture("reference", "native", *COMPILED)

HOW = Speculation(tokens=5, min_match=2, max_match=6, step_tokens=1, max_rows=1)


def naive(text):
    def match(end):
        fits = range(min(HOW.max_match, end) + 1)
        return max(n for n in fits if text[end - n : end] == text[len(text) - n :])

    length, end = max(((match(end), end) for end in range(1, len(text))), default=(0, 0))
    longer = list(text)
    for at in range(end, end + min(HOW.tokens, length - HOW.min_match + 1)):
        longer.append(longer[at])
    return longer[len(text) :]


@pytest.mark.parametrize("vocabulary", [1, 2, 5, 1000])
def test_drafts_follow_the_longest_and_latest_match(kernels, vocabulary):
    rng = random.Random(vocabulary)
    texts = [rng.choices(range(vocabulary), k=n) for n in (1, 2, 3, 9, 40, 2049, 2500)]
    table = torch.full((len(texts) + 1, 2505), -7, dtype=torch.int32)
    rows = rng.sample(range(len(table)), len(texts))
    for row, text in zip(rows, texts, strict=True):
        table[row, : len(text)] = torch.tensor(text)
    table = table.to(DEVICE)
    lines = (table.new_tensor(x) for x in (rows, [len(text) - 1 for text in texts]))
    drafts = kernels.look_up(table, *lines, HOW).tolist()
    for row, text, found in zip(rows, texts, drafts, strict=True):
        expected = naive(text)
        assert found == expected + [-1] * (HOW.tokens - len(expected))
        assert table[row, : len(text) + len(expected)].tolist() == text + expected
        assert (table[row] >= 0).sum() == len(text) + HOW.tokens
