"""The parts of the benchmark. To add one, write a `run(options)` that yields rows, and list it."""

from msgspec import Struct

from bench.models import LLAMA_8B, QWEN3_30B_A3B, SPARSE_TOY, TOY, Llama, Qwen3Moe


class Options(Struct, frozen=True, kw_only=True):
    toy: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    seconds: float = 0
    """How long this part has before it is killed."""
    tiles_file: str = ""
    """Where the sweep writes its winners."""

    @property
    def device(self) -> str:
        return "cpu" if self.toy else "cuda"

    @property
    def model(self) -> Llama:
        return TOY if self.toy else LLAMA_8B

    @property
    def sparse_model(self) -> Qwen3Moe:
        return SPARSE_TOY if self.toy else QWEN3_30B_A3B


class Part(Struct, frozen=True):
    name: str
    function: str
    """`module:name`. Only the part's own process imports it."""
    weight: float
    """Its claim on the time that is left when it starts."""
    summary: str


# The tests come last: their length is the least certain, and they inherit all unused time.
PARTS = (
    Part("ceilings", "bench.gpu.ceilings:run", 3, "copy bandwidth and matmul rate"),
    Part("attention", "bench.gpu.attention:run", 8, "paged attention against SDPA"),
    Part("kernels", "bench.gpu.kernels:run", 8, "norm, RoPE, SiLU and sampling against torch"),
    Part("adapters", "bench.gpu.adapters:run", 6, "LoRA's shrink and expand against torch"),
    Part("recurrence", "bench.gpu.recurrence:run", 6, "DeltaNet and Mamba-2 against torch"),
    Part("matrices", "bench.gpu.matrices:run", 8, "FP8, 4-bit and expert products against torch"),
    Part("serve", "bench.gpu.serve:run", 20, "a Llama-3.1-8B shape with random weights, over HTTP"),
    Part("formats", "bench.gpu.formats:run", 16, "one stream in FP8, in 4 bits and from experts"),
    Part(
        "nccl", "bench.gpu.nccl:run", 12, "timed collectives, and two ranks' tokens against one's"
    ),
    Part("tests", "bench.gpu.suite:run", 10, "the tests of the kernels and of the GPU path"),
)

# On request, and alone: it compiles for minutes, and it changes what the other parts measure.
SWEEP = Part("sweep", "bench.gpu.sweep:run", 1, "attention's tiles, for this architecture")
