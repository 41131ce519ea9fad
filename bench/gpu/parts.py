"""The parts of the benchmark. To add one, write a `run(options)` that yields rows, and list it."""

from msgspec import Struct

from bench.models import LLAMA_8B, QWEN3_30B_A3B, SPARSE_TOY, TOY, Llama, Qwen3Moe


class Options(Struct, frozen=True, kw_only=True):
    toy: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    seconds: float = 0
    """How long this part has before it is killed."""
    done: frozenset[str] = frozenset()
    """The rows that an earlier command made, which a part may leave out."""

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
    seconds: float
    """After which it counts as hung. It should take about half of that."""
    summary: str


# What is right comes before what is fast, and the server before its kernels.
PARTS = (
    Part("tests", "bench.gpu.suite:run", 360, "the tests of the kernels and of the GPU path"),
    Part("parity", "bench.gpu.parity:run", 150, "two served layers against transformers"),
    Part("memory", "bench.gpu.suite:run_memory_tests", 120, "a server's share of the card"),
    Part("nccl", "bench.gpu.nccl:run", 330, "timed collectives, two ranks against one, restarts"),
    Part(
        "serve", "bench.gpu.serve:run", 270, "Llama-3.1-8B's shape over HTTP, with random weights"
    ),
    Part("waking", "bench.gpu.waking:run", 360, "a wake against a cold start, and swaps' memory"),
    Part("ceilings", "bench.gpu.ceilings:run", 40, "copy bandwidth and matmul rate"),
    Part("attention", "bench.gpu.attention:run", 90, "paged attention against SDPA"),
    Part("formats", "bench.gpu.formats:run", 240, "one stream in FP8, in 4 bits and from experts"),
    Part("families", "bench.gpu.families:run", 540, "one stream from each of the newer families"),
    Part("drafters", "bench.gpu.drafters:run", 180, "one stream with DFlash, DFlash2 and DSpark"),
    Part("invariance", "bench.gpu.invariance:run", 240, "--batch-invariant: its bits and its cost"),
    Part("disk", "bench.gpu.disk:run", 180, "a context of 32k from the disk, after a restart"),
    Part("matrices", "bench.gpu.matrices:run", 120, "quantized and expert products against torch"),
    Part("kernels", "bench.gpu.kernels:run", 60, "norm, RoPE, SiLU and sampling against torch"),
    Part("recurrence", "bench.gpu.recurrence:run", 90, "DeltaNet and Mamba-2 against torch"),
    Part("latent", "bench.gpu.latent:run", 90, "latent attention and its indexer against torch"),
    Part(
        "dcp", "bench.gpu.context_parallel:run", 420, "a shard of a latent cache, and -dcp served"
    ),
    Part("qwen4", "bench.gpu.qwen4:run", 120, "Qwen4's streams, sparse attention and n-grams"),
    Part("compressed", "bench.gpu.compressed:run", 90, "DeepSeek V4's attention against torch"),
    Part("rivals", "bench.gpu.rivals:run", 150, "five kernels at the shapes of published times"),
    Part("adapters", "bench.gpu.adapters:run", 60, "LoRA's shrink and expand against torch"),
)
