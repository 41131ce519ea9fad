"""Prompt lookup. Only the places where a row's last token also stands are compared further."""

import numpy as np
import torch
from torch import Tensor

from aioinfer.specs.messages import Speculation


def look_up(tokens: Tensor, rows: Tensor, ends: Tensor, how: Speculation) -> Tensor:
    """In numpy, whose calls cost a tenth of torch's at these sizes."""
    last = ends.cpu().numpy()[:, None]
    own, lines = tokens[:, : last.max() + 1][rows].cpu().numpy(), np.arange(len(last))[:, None]
    line, place = np.nonzero((own == own[lines, last]) & (np.arange(own.shape[1]) < last))
    line, back = line[:, None], np.arange(how.max_match)
    earlier, recent = place[:, None] - back, last[line, 0] - back
    same = (own[line, earlier.clip(0)] == own[line, recent.clip(0)]) & (earlier >= 0)
    best = np.zeros(last.shape, np.int64)
    np.maximum.at(best[:, 0], line[:, 0], same.cumprod(1).sum(1) << 32 | place)
    match, start = best >> 32, best & 0xFFFFFFFF

    ahead = np.arange(how.tokens)
    drafts = own[lines, np.minimum(start + 1 + ahead % np.maximum(last - start, 1), last)]
    positions = torch.from_numpy(last + 1 + ahead).to(tokens.device)
    tokens[rows[:, None], positions] = torch.from_numpy(drafts).to(tokens.device)
    earned = np.where(ahead <= match - how.min_match, drafts, -1)
    return torch.from_numpy(earned).to(tokens.device)
