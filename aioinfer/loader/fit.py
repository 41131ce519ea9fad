"""Refuses a model that cannot fit before any of it is read, and says what would."""

from collections.abc import Sequence

from aioinfer.checkpoint.memory import Precision, gib, wanted_limits
from aioinfer.checkpoint.sharding import Shard, shard_of
from aioinfer.checkpoint.spec import ModelSpec
from aioinfer.config import Config
from aioinfer.errors import ConfigError
from aioinfer.parallel import ParallelState


class Fit:
    """An estimate that leans to yes: the ranks measure once they have loaded."""

    def __init__(
        self, config: Config, spec: ModelSpec, memory: Sequence[int], on_gpu: bool
    ) -> None:
        """`memory` is what each rank reports that it may use."""
        self._config = config
        self._spec = spec
        self._memory = memory
        self._on_gpu = on_gpu
        self._precision = Precision.choose(config, spec, on_gpu)
        self._limits = wanted_limits(config, spec, on_gpu)

    def check(self) -> str:
        """Return the numbers, or raise them."""
        config = self._config
        tokens, shard = self._tightest(config.tensor_parallel_size, self._memory)
        needed = config.max_model_len or min(self._spec.max_length, 256)
        weights = self._precision.weight_bytes(shard)
        numbers = (
            f"rank {shard.parallel.rank} has {gib(self._share(self._memory, shard.parallel))}, its "
            f"weights take {gib(weights)} and a step {gib(self._step_bytes(shard))}"
        )
        if adapters := self._precision.adapter_bytes(shard, config):
            numbers += f", beside {gib(adapters)} of adapter slots"
        if tokens >= needed and self._spec.encoder is not None:
            return numbers
        if tokens >= needed:
            return f"{numbers}, which leaves room for up to {tokens:,} tokens of KV cache"

        cures = []
        if tokens >= 512:  # rounded well down, since this is only an estimate
            cures.append(f"--max-model-len {1 << ((tokens * 3 // 4).bit_length() - 1)}")
        if self._on_gpu and (size := self._smallest_tensor_size(needed)):
            cures.append(f"-tp {size}")
        if adapters:
            cures.append("a lower --max-loras or --max-lora-rank")
        if self._on_gpu and config.gpu_memory_utilization < 0.9:
            cures.append("a higher --gpu-memory-utilization")
        cache = needed * self._precision.kv_bytes_per_token(shard)
        raise ConfigError(
            f"The model does not fit: {numbers}, and {needed} tokens of KV cache take "
            f"{gib(cache)}. Try {', or '.join(cures or ['a smaller model'])}."
        )

    def _tightest(self, tp_size: int, memory: Sequence[int]) -> tuple[int, Shard]:
        """The fewest tokens of KV cache that any rank has room for, and that rank's shard."""
        stages = self._config.pipeline_parallel_size
        rooms = []
        for rank in range(tp_size * stages):
            shard = shard_of(self._spec, ParallelState(rank, tp_size, stages))
            used = self._precision.weight_bytes(shard) + self._step_bytes(shard)
            used += self._precision.adapter_bytes(shard, self._config)
            spare = self._share(memory, shard.parallel) - used
            rooms.append((spare // max(1, self._precision.kv_bytes_per_token(shard)), shard))
        return min(rooms, key=lambda room: room[0])

    def _smallest_tensor_size(self, needed: int) -> int | None:
        stages = self._config.pipeline_parallel_size
        for size in (2, 4, 8, 16, 32, 64):
            if self._config.tensor_parallel_size < size <= self._spec.heads:
                memory = [max(self._memory) - (1 << 30)] * (size * stages)  # less NCCL's buffers
                if self._tightest(size, memory)[0] >= needed:
                    return size
        return None

    def _share(self, memory: Sequence[int], parallel: ParallelState) -> int:
        return max(
            0, memory[parallel.rank] if self._on_gpu else min(memory) // self._config.ranks_per_host
        )

    def _step_bytes(self, shard: Shard) -> int:
        """The largest step's activations and logits."""
        spec, limits = self._spec, self._limits
        activations = limits.max_step_tokens * (4 * spec.hidden_size + 3 * shard.widest_mlp) * 2
        samples = shard.parallel.is_last_stage and spec.head == "tokens"
        return activations + samples * limits.max_rows * spec.vocab_size * 6
