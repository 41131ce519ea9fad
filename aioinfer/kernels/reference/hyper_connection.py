"""The step from one block to the next in a model with hyper-connections."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights, Streams


def hyper_connect(
    x: Tensor, residual: Streams | None, weights: HyperConnectionWeights, spec: HyperConnectionSpec
) -> tuple[Tensor, Streams]:
    count = spec.streams
    values = x
    if residual is not None:
        values = residual._replace(values=residual.values.float()).plus(x.float()).to(x.dtype)
    streams = values.float()

    flat = streams.flatten(1)
    projected = F.linear(F.rms_norm(flat, flat.shape[1:], eps=spec.norm_eps), weights.projection)
    logits = torch.addcmul(weights.bias, projected, weights.scale).view(len(x), -1, count)
    pre, post, comb = logits.split([1, 1, count], 1)
    comb = comb.softmax(2) + spec.eps
    comb /= comb.sum(1, keepdim=True) + spec.eps
    for _ in range(spec.sinkhorn_iterations - 1):
        comb /= comb.sum(2, keepdim=True) + spec.eps
        comb /= comb.sum(1, keepdim=True) + spec.eps

    collapsed = torch.bmm(pre.sigmoid() + spec.eps, streams)[:, 0]
    normed = F.rms_norm(collapsed, weights.norm.shape, weights.norm.float(), spec.norm_eps)
    return normed.to(x.dtype), Streams(values, torch.cat([2 * post.sigmoid(), comb], 1))
