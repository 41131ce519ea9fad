"""The settings of one served model. The engine and the layers below it read only these."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from aioinfer.config.adapters import LoraModule
from aioinfer.config.fields import Count, Seconds, between, flag
from aioinfer.config.images import MultimodalLimits
from aioinfer.config.json_flags import JSON_FLAGS, parse_json_flag
from aioinfer.config.kv_transfer import KVTransferConfig
from aioinfer.config.parsers import (
    ReasoningParser,
    StructuredOutputsConfig,
    TokenizerMode,
    ToolParser,
)
from aioinfer.config.pooler import PoolerConfig
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.specs.media import Modality

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

DType = Literal["float32", "float16", "bfloat16"]
Quantization = Literal[
    "fp8", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
    "compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "mxfp4",
    "gpt_oss_mxfp4", "mxfp8", "fbgemm_fp8", "deepseek_v4_fp8", "auto-round", "inc",
]  # fmt: skip


class ModelConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, flag("model", "A Hugging Face Hub name or a folder.")] = DEFAULT_MODEL
    served_model_name: Annotated[
        tuple[str, ...], flag("model", "Names that requests may use. Default: the model's.")
    ] = ()
    revision: Annotated[str | None, flag("model", "The Hub branch, tag or commit.")] = None
    download_dir: Annotated[
        str | None, flag("model", "Where downloads go. Default: the Hub's cache.")
    ] = None
    trust_remote_code: Annotated[
        bool, flag("model", "Let the checkpoint's own Python code define its tokenizer.")
    ] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        flag("model", "`dummy` makes random weights and needs only a config.json."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16", "float", "half"],
        flag(
            "model",
            "Precision. `auto` is 16-bit. On a CPU, only `float32` is exact, and the others keep "
            "16-bit weights and sum in float32.",
        ),
    ] = "auto"
    model_impl: Annotated[
        Literal["auto", "vllm", "transformers"],
        flag(
            "model",
            "Whose layers run the model. `vllm` is aioinfer's own, and `auto` takes transformers' "
            "for an architecture that aioinfer lacks.",
        ),
    ] = "auto"
    quantization: Annotated[
        Quantization | None,
        flag(
            "model",
            "`fp8` quantizes a 16-bit checkpoint as it loads. A quantized one needs no flag.",
            short="-q",
        ),
    ] = None
    max_model_len: Annotated[
        Count | None,
        flag("model", "Most tokens in a prompt and its reply. Default: the longest that fits."),
    ] = None
    hf_overrides: Annotated[
        dict[str, Any] | None, flag("model", "A JSON object of values to replace in config.json.")
    ] = None
    tokenizer: Annotated[
        str | None, flag("model", "The Hub name or folder of another tokenizer to use.")
    ] = None
    tokenizer_revision: Annotated[
        str | None, flag("model", "The tokenizer's Hub branch, tag or commit.")
    ] = None
    tokenizer_mode: Annotated[
        TokenizerMode,
        flag(
            "model",
            "vLLM's name for a model's own encoder. Chats are always rendered by a template. "
            "`deepseek_v32` and `deepseek_v4` choose a built-in one if the checkpoint has none.",
        ),
    ] = "auto"
    chat_template: Annotated[
        str | None, flag("model", "A Jinja file, or the template itself, to use for chat.")
    ] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        flag(
            "model",
            "Whether the template gets a message's content as text or as a list of parts. `auto` "
            "is text, unless the template cannot show that.",
        ),
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        flag("model", "A JSON object of template variables, which a request's override."),
    ] = None

    generation_config: Annotated[
        str,
        flag(
            "sampling",
            "Where defaults come from: `auto` is the model's generation_config.json, `vllm` is "
            "nowhere, and anything else is a folder that holds that file.",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None,
        flag("sampling", "A JSON object of sampling defaults that override the above."),
    ] = None
    seed: Annotated[
        Annotated[int, between(-(2**63), 2**63 - 1)] | None,
        flag("sampling", "Makes the seeds of unseeded requests repeat from start to start."),
    ] = None
    max_logprobs: Annotated[
        int, between(0, 1 << 20), flag("sampling", "Most alternatives listed for one token.")
    ] = 20
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        flag(
            "sampling",
            "`processed_logprobs` scores a reply after penalties, masks, temperature and filters.",
        ),
    ] = "raw_logprobs"
    return_tokens_as_token_ids: Annotated[
        bool, flag("sampling", "Write tokens in log-probabilities as `token_id:N`.")
    ] = False

    tool_call_parser: Annotated[
        ToolParser,
        flag("tools", "How the model writes tool calls. `auto` reads the chat template."),
    ] = "auto"
    enable_auto_tool_choice: Annotated[
        bool, flag("tools", "Changes nothing: the model may always choose to call a tool.")
    ] = False
    exclude_tools_when_tool_choice_none: Annotated[
        bool, flag("tools", "Leave the tools out of the prompt when `tool_choice` is `none`.")
    ] = False
    enable_reasoning: Annotated[
        bool, flag("tools", "Split a think block from the rest of the reply.")
    ] = True
    reasoning_parser: Annotated[
        ReasoningParser,
        flag("tools", "How the model marks a think block. `auto` reads the chat template."),
    ] = "auto"
    structured_outputs_config: Annotated[
        StructuredOutputsConfig | None,
        flag(
            "tools",
            "A JSON object with `reasoning_parser`. Its `backend`, `disable_any_whitespace` and "
            "`disable_fallback` have no effect.",
        ),
    ] = None

    language_model_only: Annotated[
        bool, flag("images", "Leave out a model's vision and audio encoders, and serve text alone.")
    ] = False
    omit_images: Annotated[
        bool,
        flag(
            "images",
            "Replace a file, or media that the model cannot take, with a note. Default: a 400.",
        ),
    ] = False
    limit_mm_per_prompt: Annotated[
        MultimodalLimits | None,
        flag(
            "images",
            "The most images, videos and audio clips in a request, as in "
            '`{"image": 4, "video": 1, "audio": 0}`. Default: 999 each.',
        ),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        flag("images", "A JSON object of the processors' settings, such as `max_pixels`."),
    ] = None
    media_io_kwargs: Annotated[
        dict[str, Any] | None,
        flag("images", 'How media is decoded, as in `{"video": {"num_frames": 16}}`.'),
    ] = None
    trust_request_mm_kwargs: Annotated[
        bool,
        flag("images", "Let a request send `mm_processor_kwargs` and `media_io_kwargs`."),
    ] = False
    max_queued_image_bytes: Annotated[
        Annotated[int, between(1, 2**50)] | None,
        flag(
            "images",
            "Memory for the media of requests under way. More get a 429. Default: a sixteenth "
            "of the host's, and at most 4 GiB.",
        ),
    ] = None
    allowed_media_domains: Annotated[
        tuple[str, ...],
        flag("images", "The hosts that images, video and audio may be fetched from."),
    ] = ()
    allowed_local_media_path: Annotated[
        str | None, flag("images", "The folder that `file:` URLs may read from.")
    ] = None

    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        flag("pooling", "`pooling` leaves out a chat model's head. It embeds either way."),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "embed", "classify"],
        flag("pooling", "`embed` leaves out any head. `classify` insists on a classifier's."),
    ] = "auto"
    pooler_config: Annotated[
        PoolerConfig | None,
        flag(
            "pooling",
            "A JSON object with `pooling_type` (LAST, MEAN, CLS), `normalize` or `use_activation`.",
        ),
    ] = None

    enable_lora: Annotated[
        bool, flag("adapters", "Make room for LoRA adapters. The next two flags imply it.")
    ] = False
    lora_modules: Annotated[
        tuple[LoraModule, ...],
        flag("adapters", "Adapters to start with, as `name=folder`, `name=hub/name` or JSON."),
    ] = ()
    allow_runtime_lora: Annotated[
        bool,
        flag(
            "adapters",
            "Let clients load and unload adapters. With one of the two flags above, "
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does so too.",
        ),
    ] = False
    lora_root: Annotated[
        str | None, flag("adapters", "The folder that clients' paths start from, and stay in.")
    ] = None
    lora_state: Annotated[
        str | None, flag("adapters", "A file that keeps clients' adapters over a restart.")
    ] = None
    max_loras: Annotated[
        int, between(1, 256), flag("adapters", "Adapters on the device. Others take turns.")
    ] = 8
    max_lora_rank: Annotated[
        int, between(1, 512), flag("adapters", "The highest rank that an adapter may have.")
    ] = 16
    max_cpu_loras: Annotated[
        Count | None,
        flag("adapters", "Adapters held in host memory. More are paged from disk. Default: all."),
    ] = None

    max_queued_requests: Annotated[
        int,
        between(0, 2**30),
        flag("limits", "Sequences accepted beyond --max-num-seqs. More get a 429."),
    ] = 2048
    max_queued_tokens: Annotated[
        Count, flag("limits", "Prompt tokens that may wait to run. More get a 429.")
    ] = 1 << 23

    max_num_seqs: Annotated[
        Annotated[int, between(1, 16384)] | None,
        flag("batching", "Most sequences that run at once. Default: 256, or 1024 on a large GPU."),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        flag(
            "batching",
            "Most tokens in one step. Default: 512 on a CPU, 2048 on a GPU, 8192 on a large one, "
            "and fewer for a long prompt if running streams would wait over 0.2 s.",
        ),
    ] = None
    block_size: Annotated[
        Literal[1, 2, 4, 8, 16, 32, 64, 128, 256],
        flag("batching", "Tokens in one block of the KV cache."),
    ] = 16
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        flag("batching", "This server's share of each GPU's total memory, graphs included."),
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        Annotated[int, between(1, 2**50)] | None,
        flag(
            "batching",
            "Each rank's KV cache. Default: what is left of the GPU's share; 1 GiB on a CPU.",
        ),
    ] = None
    kv_offloading_size: Annotated[
        float,
        between(0, 2**20),
        flag("batching", "GiB of host memory for prefixes that leave a replica's KV cache."),
    ] = 0
    kv_offloading_dir: Annotated[
        str | None,
        flag("batching", "A folder that keeps prefixes beyond host memory, and over a restart."),
    ] = None
    kv_offloading_dir_size: Annotated[
        float,
        Meta(gt=0, le=2**30),
        flag("batching", "GiB that --kv-offloading-dir may hold, for all servers that share it."),
    ] = 64
    kv_offloading_timeout: Annotated[
        Seconds,
        flag(
            "batching", "Seconds to wait for one read from that folder, before computing instead."
        ),
    ] = 2
    kv_transfer_config: Annotated[
        KVTransferConfig | None,
        flag("batching", "vLLM's JSON for OffloadingConnector, with host memory or an `fs` tier."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"],
        flag("batching", "`fp8` halves the KV cache. `auto` is the model's precision."),
    ] = "auto"
    enable_prefix_caching: Annotated[
        bool, flag("batching", "Reuse the KV cache of prefixes that other requests computed.")
    ] = True
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"],
        flag("batching", "`priority` runs requests with a lower `priority` first."),
    ] = "fcfs"
    speculative_config: Annotated[
        SpeculativeConfig | None,
        flag(
            "batching", 'Speculative decoding, such as `{"method": "mtp"}` or `{"model": DRAFTER}`.'
        ),
    ] = None

    device: Annotated[
        Literal["auto", "cuda", "cpu"], flag("devices", "`auto` is CUDA where there is a GPU.")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "triton", "torch"],
        flag("devices", "`auto` is Triton on a GPU, and on a CPU, C where there is a compiler."),
    ] = "auto"
    attention_backend: Annotated[
        str | None,
        flag(
            "devices",
            "The attention to try first on a GPU: FLASH_ATTN (needs aioinfer[flash-attn]), "
            "TRITON_ATTN or TORCH_SDPA. Default: the fastest that passes its check.",
        ),
    ] = None
    enforce_eager: Annotated[
        bool, flag("devices", "Do not use CUDA graphs, or tapes on a CPU.")
    ] = False
    batch_invariant: Annotated[
        bool,
        flag(
            "devices",
            "Make a reply the same, bit for bit, in any batch, at some cost in speed. "
            "VLLM_BATCH_INVARIANT=1 does so too.",
        ),
    ] = False
    enable_torch_symm_mem: Annotated[
        bool,
        flag(
            "devices",
            "With -tp, add up small tensors in torch's symmetric memory, if a probe at start finds "
            "that right and faster than NCCL. Untried on GPUs.",
        ),
    ] = False
    tensor_parallel_size: Annotated[
        int, between(1, 256), flag("devices", "Ranks that share each layer.", short="-tp")
    ] = 1
    decode_context_parallel_size: Annotated[
        Literal[1, 2, 4, 8, 16, 32, 64],
        flag(
            "devices",
            "Ranks of a -tp group that share out a sequence's KV cache, which they would otherwise "
            "each hold: for latent attention, or where -tp exceeds the KV heads.",
            short="-dcp",
        ),
    ] = 1
    pipeline_parallel_size: Annotated[
        int, between(1, 256), flag("devices", "Stages that share the layers.", short="-pp")
    ] = 1
    data_parallel_size: Annotated[
        int,
        between(1, 256),
        flag("devices", "Replicas behind one port, each with -tp x -pp ranks.", short="-dp"),
    ] = 1

    devices: Annotated[
        tuple[int, ...],
        flag("models", "The GPUs that the model may be placed on, as in `0,1`. Default: any."),
    ] = ()
    on_demand: Annotated[
        bool,
        flag("models", "Load the model at its first request, and let it make way for others."),
    ] = False
    sleep_idle_seconds: Annotated[
        Seconds | None,
        flag("models", "Seconds without a request after which an on-demand model sleeps."),
    ] = None
    on_demand_timeout: Annotated[
        Seconds,
        flag("models", "Seconds that a request waits for its model to load or wake. Then a 503."),
    ] = 300

    nnodes: Annotated[
        int, between(1, 256), flag("hosts", "Hosts that share the ranks equally.", short="-n")
    ] = 1

    startup_timeout: Annotated[
        Seconds, flag("lifecycle", "Seconds without progress that end a start.")
    ] = 120
    step_timeout: Annotated[
        Seconds, flag("lifecycle", "Seconds without progress that end a running server.")
    ] = 30
    max_restarts: Annotated[
        int,
        between(0, 10**6),
        flag("lifecycle", "Times that failed workers are replaced, with no request lost."),
    ] = 0
    restart_window: Annotated[
        Seconds, flag("lifecycle", "Seconds after which a restart no longer counts.")
    ] = 3600

    def __post_init__(self) -> None:
        for name in JSON_FLAGS:
            force_setattr(self, name, parse_json_flag(name, getattr(self, name)))
        if transfer := self.kv_transfer_config:
            force_setattr(self, "kv_offloading_size", self.kv_offloading_size or transfer.host_gib)
            force_setattr(self, "kv_offloading_dir", self.kv_offloading_dir or transfer.folder)
        speculative = self.speculative_config
        if speculative and speculative.method == "mtp" and speculative.model == self.model:
            # vLLM's examples name the served model itself as the drafter.
            force_setattr(self, "speculative_config", replace(speculative, model=None))

    @property
    def world_size(self) -> int:
        """The number of ranks in one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def devices_per_host(self) -> int:
        """Hosts share the ranks of all replicas equally, in order."""
        return self.world_size * self.data_parallel_size // self.nnodes

    @property
    def ranks_per_host(self) -> int:
        """How many of one replica's ranks share a host."""
        return min(self.world_size, self.devices_per_host)

    def ranks_of(self, host: int) -> range:
        """The ranks that a replica has on one of its hosts, counted within the replica."""
        first = host * self.devices_per_host % self.world_size
        return range(first, first + self.ranks_per_host)

    @property
    def watch_interval(self) -> float:
        """Seconds between two checks of a deadline."""
        return min(1, self.step_timeout / 10, self.startup_timeout / 10)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    def max_items(self, modality: Modality) -> int:
        """The most images, videos or clips in a request. An encoder for none is not loaded."""
        if self.language_model_only:
            return 0
        return int(getattr(self.limit_mm_per_prompt or MultimodalLimits(), modality))

    @property
    def adapter_sources(self) -> dict[str, str]:
        """From the name of each adapter in --lora-modules to its folder or Hub name."""
        return {module.name: module.path for module in self.lora_modules}

    @property
    def chosen_reasoning_parser(self) -> ReasoningParser:
        """As in vLLM, --reasoning-parser wins over --structured-outputs-config."""
        if self.reasoning_parser == "auto" and self.structured_outputs_config:
            return self.structured_outputs_config.reasoning_parser
        return self.reasoning_parser

    @property
    def offloads(self) -> bool:
        return (
            bool(self.kv_offloading_size or self.kv_offloading_dir) and self.enable_prefix_caching
        )

    @property
    def adapter_slots(self) -> int:
        wanted = self.enable_lora or self.lora_modules or self.allow_runtime_lora
        return self.max_loras if wanted else 0


AnyConfig = TypeVar("AnyConfig", bound=ModelConfig)
"""The type of a config that a function changes and returns: a model's or a server's."""
