"""Two versions of a tiny model, and what transformers makes of each."""

import shutil

import torch
from transformers import AutoModelForCausalLM

from tests import reference
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import retrained

PROMPT = [*range(40)]
"""Fills two blocks, so that a second request hits the prefix cache."""
_MAX_CHECKED = 100


def make_versions(parent, family="llama", **settings):
    """Return two models in transformers, each with its checkpoint in `folder`."""
    old = make_checkpoint(parent / "old", family, max_position_embeddings=32768, **settings)
    old.folder = parent / "old"
    folder = retrained(old.folder)
    new = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    new.folder = folder
    return old, new


def copy_of(model, folder):
    return shutil.copytree(model.folder, folder)


def assert_made_by(model, prompt, tokens, logprobs, start=0, end=None):
    """The model gives these log-probabilities to a span's first tokens, whichever were sampled."""
    end = min(len(tokens) if end is None else end, start + _MAX_CHECKED)
    ids = [*prompt, *tokens[:end]]
    rows = reference.logprobs(model, ids)[len(prompt) - 1 : -1]
    expected = rows[torch.arange(len(rows)), ids[len(prompt) :]][start:]
    assert len(expected)
    torch.testing.assert_close(torch.tensor(logprobs[start:end]), expected, atol=2e-3, rtol=0)
