"""Prompt lookup. Only the positions that hold a row's last token are compared further."""

import numpy as np
import torch
from torch import Tensor

from aioinfer.specs.messages import Speculation


def look_up(tokens: Tensor, rows: Tensor, ends: Tensor, speculation: Speculation) -> Tensor:
    """This uses NumPy, whose calls cost a tenth of torch's at these sizes."""
    last = ends.cpu().numpy()[:, None]
    history = tokens[:, : last.max() + 1][rows].cpu().numpy()
    all_seqs = np.arange(len(last))[:, None]
    seq, position = np.nonzero(
        (history == history[all_seqs, last]) & (np.arange(history.shape[1]) < last)
    )
    seq = seq[:, None]
    back = np.arange(speculation.max_match)
    earlier = position[:, None] - back
    recent = last[seq, 0] - back
    same = (history[seq, earlier.clip(0)] == history[seq, recent.clip(0)]) & (earlier >= 0)
    # A match's length goes above its position, so the maximum is the longest and then the latest.
    best = np.zeros(last.shape, np.int64)
    np.maximum.at(best[:, 0], seq[:, 0], same.cumprod(1).sum(1) << 32 | position)
    match, start = best >> 32, best & 0xFFFFFFFF

    ahead = np.arange(speculation.tokens)
    drafts = history[all_seqs, np.minimum(start + 1 + ahead % np.maximum(last - start, 1), last)]
    positions = torch.from_numpy(last + 1 + ahead).to(tokens.device)
    tokens[rows[:, None], positions] = torch.from_numpy(drafts).to(tokens.device)
    kept = np.where(ahead <= match - speculation.min_match, drafts, -1)
    return torch.from_numpy(kept).to(tokens.device)
