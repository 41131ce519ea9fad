"""KDA's decay, which differs between a head's key channels, within one chunk of a scan.

A later query meets an earlier key as `sum(q * k * decay between them)`. That is a matrix product
only if the decay is split into one factor for the query and one for the key. Splitting it at the
chunk's start would overflow, so each pair is split at a token between the two, where both factors
are at most 1. Pairs whose indices first differ in the same bit can share that token, so a chunk of
32 tokens takes five rounds of products.
"""

import triton
import triton.language as tl

DECAY_ROW_TOKENS = tl.constexpr(8)
"""A long sequence has at least this many tokens for each of its chunks."""


@triton.jit
def channel_log_decay(dt, dt_bias, A, min_log_decay, head, dim, KEY_DIM: tl.constexpr):
    """`dt` points to the rows of tokens, and `dim` is a row of channels."""
    channel = head * KEY_DIM + dim
    raw = tl.load(dt + channel, dim < KEY_DIM, other=0.0).to(tl.float32)
    raw += tl.load(dt_bias + channel, dim < KEY_DIM, other=0.0)
    return min_log_decay / (1.0 + tl.exp(tl.load(A + head) * raw))


@triton.jit
def decayed_products(q, k, since_start):
    """The decayed products of queries with keys, and of keys with keys, as [later, earlier].

    `since_start` is the logarithm of each channel's decay up to each token. The keys' products
    leave out the diagonal.
    """
    CHUNK: tl.constexpr = q.shape[0]
    later = tl.arange(0, CHUNK)[:, None]
    earlier = tl.arange(0, CHUNK)[None, :]
    apart = tl.where(later > earlier, later ^ earlier, 0)
    own = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)
    query_key = tl.where(later == earlier, own[:, None], 0.0)
    key_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    block = 1
    while block < CHUNK:
        middle = tl.broadcast_to((later | (2 * block - 1)) - block, since_start.shape)
        decay = tl.exp(-tl.abs(since_start - tl.gather(since_start, middle, 0)))
        queries = (q * decay).to(q.dtype)
        keys = (k * decay).to(k.dtype)
        is_due = (apart >= block) & (apart < 2 * block)
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        query_key = tl.where(is_due, products, query_key)
        key_key = tl.where(is_due, tl.dot(keys, tl.trans(keys), input_precision="ieee"), key_key)
        block *= 2
    return query_key, key_key
