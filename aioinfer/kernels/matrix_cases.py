"""The products that start-up checks for a shard with quantized weights or with experts.

Sizes are run-time values, so small matrices run the same compiled code as the model's own.
"""

from collections.abc import Iterator

from torch import Tensor

from aioinfer.checkpoint.sharding import Shard
from aioinfer.checkpoint.spec import ExpertSpec
from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import stack_experts

_ROWS = (3, 40, 70)  # one for each size of tile
_DISTINCT_EXPERTS = 7  # the rest are copies, since drawing them is slow


def matrix_results(kernels: Kernels, shard: Shard, cases: Cases) -> Iterator[tuple[str, Tensor]]:
    spec = shard.spec
    if how := spec.quantization:
        inputs, outputs = min(spec.hidden_size, 1024), 80  # enough inputs to be split
        weight = cases.quantized(how, outputs, inputs, reordered=True)
        biases = [None, cases.normal(outputs)] if spec.qkv_bias else [None]
        for rows in _ROWS:
            # Small, since an H100's sums of 8-bit products are a little coarser than float16.
            x = cases.coarse(rows, inputs) / 4
            yield from (("a quantized product", kernels.multiply(x, weight, b)) for b in biases)
    if spec.experts and any(map(spec.has_experts, shard.layers)):
        yield from (
            ("a mixture of experts", y) for y in _mixed(kernels, shard, spec.experts, cases)
        )


def _mixed(kernels: Kernels, shard: Shard, spec: ExpertSpec, cases: Cases) -> Iterator[Tensor]:
    how = shard.spec.quantization
    hidden, size = min(shard.spec.hidden_size, 256), min(len(shard.expert_mlp), 256)
    stacks = []
    for shape in (2 * size, hidden), (hidden, size):
        some = [cases.weight(how, *shape) for _ in range(_DISTINCT_EXPERTS)]
        stacks.append(stack_experts([some[index % len(some)] for index in range(spec.count)]))
    gate_up, down = stacks
    # Only some experts are chosen, since the reference is slow to dequantize each.
    sparsity = -(-spec.count // (2 * spec.top_k))
    for rows in _ROWS:
        x = cases.coarse(tokens := rows * sparsity, hidden) / 2
        logits = x.new_full((tokens, spec.count), -1e4)
        logits[:, ::sparsity] = cases.untied(tokens, -(-spec.count // sparsity))
        slots = cases.ints([*range(tokens - 1), -1])
        yield kernels.fused_moe(x, logits, slots, gate_up, down, spec)[:-1]
