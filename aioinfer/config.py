"""Every setting, documented once. The command line's flags are generated from these fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

DType = Literal["float32", "float16", "bfloat16"]


def _flag(group: str, description: str, *, short: str | None = None) -> Meta:
    return Meta(description=description, extra={"group": group, "short": short})


def _between(low: float, high: float) -> Any:
    return Meta(ge=low, le=high)


Count = Annotated[int, _between(1, 2**30)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, _flag("model", "A Hugging Face Hub name or a folder.")] = DEFAULT_MODEL
    revision: Annotated[str | None, _flag("model", "The Hub branch, tag or commit.")] = None
    download_dir: Annotated[
        str | None, _flag("model", "Where downloads go. Default: the Hub's cache.")
    ] = None
    trust_remote_code: Annotated[
        bool, _flag("model", "Let the checkpoint's own Python code define its tokenizer.")
    ] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        _flag("model", "`dummy` makes random weights and needs only a config.json."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16", "float", "half"],
        _flag(
            "model",
            "Precision. `auto` is 16-bit on a GPU, and packed 16-bit weights with float32 "
            "activations on a CPU.",
        ),
    ] = "auto"
    max_model_len: Annotated[
        Count | None,
        _flag("model", "Most tokens in a prompt and its reply. Default: the longest that fits."),
    ] = None

    host: Annotated[str, _flag("server", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, _between(0, 65535), _flag("server", "The port to listen on; 0 picks a free one.")
    ] = 8000
    served_model_name: Annotated[
        tuple[str, ...], _flag("server", "Names that requests may use. Default: the model's.")
    ] = ()

    max_num_seqs: Annotated[
        int, _between(1, 16384), _flag("batching", "Most sequences that run at once.")
    ] = 256
    max_num_batched_tokens: Annotated[
        Count | None,
        _flag("batching", "Most tokens in one step. Default: 2048 on a GPU, 512 on a CPU."),
    ] = None
    block_size: Annotated[
        Literal[1, 2, 4, 8, 16, 32, 64, 128, 256],
        _flag("batching", "Tokens in one block of the KV cache."),
    ] = 16
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        _flag("batching", "This server's share of each GPU's total memory, graphs included."),
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        Annotated[int, _between(1, 2**50)] | None,
        _flag(
            "batching",
            "Each rank's KV cache. Default: what is left of the GPU's share; 1 GiB on a CPU.",
        ),
    ] = None

    device: Annotated[
        Literal["auto", "cuda", "cpu"], _flag("devices", "`auto` is CUDA where there is a GPU.")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "triton", "torch"],
        _flag("devices", "`auto` is Triton on a GPU and torch on a CPU."),
    ] = "auto"
    enforce_eager: Annotated[bool, _flag("devices", "Do not use CUDA graphs.")] = False
    tensor_parallel_size: Annotated[
        int, _between(1, 256), _flag("devices", "Ranks that share each layer.", short="-tp")
    ] = 1
    pipeline_parallel_size: Annotated[
        int, _between(1, 256), _flag("devices", "Stages that share the layers.", short="-pp")
    ] = 1

    startup_timeout: Annotated[
        Seconds, _flag("lifecycle", "Seconds without progress that end a start.")
    ] = 120
    step_timeout: Annotated[
        Seconds, _flag("lifecycle", "Seconds without progress that end a running server.")
    ] = 30
    shutdown_timeout: Annotated[
        float,
        _between(0, 1e6),
        _flag("lifecycle", "Seconds that running requests get to finish after SIGTERM."),
    ] = 30
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _flag("lifecycle", "The least to log.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], _flag("lifecycle", "`json` writes one object on each line.")
    ] = "text"

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)
