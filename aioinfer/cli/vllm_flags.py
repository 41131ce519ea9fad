"""vLLM's flags that are not fields of `Config`: other names, ignored ones and refused ones.

The tables write `name` for a switch, `name=` for a flag with one value and `name=...` for one
with several. When a feature arrives, give `Config` its fields and delete its row.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Alias(NamedTuple):
    name: str
    keys: tuple[str, ...] = ()
    inverted: bool = False


class Refusal(NamedTuple):
    reason: str
    flags: str
    harmless: tuple[str, ...] = ()
    """Values that ask for what happens anyway. So do `None`, and a switch that is off."""


ALIASES = {
    "disable-log-requests": Alias("enable-log-requests", inverted=True),
    "disable-uvicorn-access-log": Alias("disable-access-log"),
    "max-num-queued-reqs": Alias("max-queued-requests"),
    "max-num-queued-tokens": Alias("max-queued-tokens"),
    "ngram-prompt-lookup-max": Alias("speculative-config", ("prompt_lookup_max",)),
    "ngram-prompt-lookup-min": Alias("speculative-config", ("prompt_lookup_min",)),
    "num-speculative-tokens": Alias("speculative-config", ("num_speculative_tokens",)),
    "override-pooler-config": Alias("pooler-config"),
    "rope-scaling": Alias("hf-overrides", ("rope_scaling",)),
    "rope-theta": Alias("hf-overrides", ("rope_theta",)),
    "spec-method": Alias("speculative-config", ("method",)),
    "spec-model": Alias("speculative-config", ("model",)),
    "spec-tokens": Alias("speculative-config", ("num_speculative_tokens",)),
    "speculative-model": Alias("speculative-config", ("model",)),
    "uvicorn-log-level": Alias("log-level"),
}

TASKS = {
    "auto": ("runner", "auto"),
    "generate": ("runner", "generate"),
    "embed": ("convert", "embed"),
    "embedding": ("convert", "embed"),
    "classify": ("convert", "classify"),
    "reward": ("convert", "classify"),
    "score": ("runner", "pooling"),
}
"""Each value of `--task`, as the flag and value that it stands for."""

SYNONYMS = {
    "convert": {"none": "auto", "reward": "classify"},
    "max-model-len": {"auto": "None", "-1": "None"},
    "max-logprobs": {"-1": "1M"},
    "load-format": dict.fromkeys(("hf", "fastsafetensors", "runai_streamer"), "safetensors"),
    "log-level": {"trace": "debug", "warn": "warning", "critical": "error"},
    "reasoning-parser": {"": "auto", "none": "auto"},
    "tool-call-parser": {"": "auto", "none": "auto"},
}

SHORTS = {
    "O": "optimization-level",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dcp": "decode-context-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpl": "data-parallel-size-local",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "pcp": "prefill-context-parallel-size",
    "sc": "speculative-config",
}

IGNORED = {
    "processes": """
        api-server-count= cpu-distributed-timeout-seconds= data-parallel-backend=
        disable-custom-all-reduce disable-frontend-multiprocessing distributed-executor-backend=
        distributed-timeout-seconds= engine-use-ray numa-bind
        ray-workers-use-nsight renderer-num-workers= tokenizer-pool-extra-config=
        tokenizer-pool-size= tokenizer-pool-type= worker-use-ray""",
    "memory": """
        calculate-kv-scales cpu-offload-gb= disable-hybrid-kv-cache-manager enable-cumem-allocator
        enable-sleep-mode kv-offloading-backend= kv-offloading-size= num-gpu-blocks-override=
        preemption-mode= prefix-caching-hash-algo= swap-space= use-v2-block-manager""",
    "scheduling": """
        async-scheduling disable-async-output-proc enable-chunked-prefill enable-dbo
        long-prefill-token-threshold= max-long-partial-prefills= max-num-partial-prefills=
        multi-step-stream-outputs num-lookahead-slots= num-scheduler-steps= performance-mode=
        scheduler-delay-factor= stream-interval=""",
    "kernels": """
        attention-backend= attention-config= compilation-config= cuda-graph-sizes=...
        cudagraph-capture-sizes=... disable-cascade-attn enable-flashinfer-autotune kernel-config=
        linear-backend= max-context-len-to-capture= max-cudagraph-capture-size=
        max-seq-len-to-capture= model-impl= optimization-level=""",
    "loading": """
        ignore-patterns=... max-parallel-loading-workers= model-loader-extra-config=
        pt-load-map-location= safetensors-load-strategy= use-tqdm-on-load""",
    "adapters": """
        default-mm-loras= enable-lora-bias enable-tower-connector-lora fully-sharded-loras
        lora-dtype= lora-extra-vocab-size= specialize-active-lora""",
    "other kinds of model": """
        all2all-backend= allowed-local-media-path= allowed-media-domains=...
        disable-chunked-mm-input disable-mm-preprocessor-cache enable-eplb enable-expert-parallel
        eplb-config= interleave-mm-strings language-model-only limit-mm-per-prompt=
        mamba-cache-dtype= mamba-cache-mode= mamba-ssm-cache-dtype= media-io-kwargs=
        mm-encoder-tp-mode= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-kwargs=
        moe-backend= skip-mm-profiling""",
    "HTTP": """
        disable-fastapi-docs enable-offline-docs enable-prompt-tokens-details
        enable-request-id-headers enable-server-load-tracking enable-ssl-refresh
        enable-tokenizer-info-endpoint guided-decoding-backend= h11-max-header-count=
        h11-max-incomplete-event-size=""",
    "logs and traces": """
        aggregate-engine-logging collect-detailed-traces=... cudagraph-metrics
        disable-access-log-for-endpoints= enable-log-deltas enable-log-outputs enable-mfu-metrics
        kv-cache-metrics kv-cache-metrics-sample= log-config-file= log-error-stack logging-config=
        otlp-traces-endpoint= profiler-config= show-hidden-metrics-for-version=""",
}

REFUSED = (
    Refusal("an adapter is applied whole", "lora-target-modules=..."),
    Refusal("all adapters share the model's RoPE", "long-lora-scaling-factors=..."),
    Refusal(
        "a checkpoint's config says how it is quantized, and `-q fp8` has no settings",
        "quantization-config= quantization-param-path=",
    ),
    Refusal("drafts come from the prompt", "speculative-draft-tensor-parallel-size=", ("1",)),
    Refusal("clients run their own tools", "tool-server="),
    Refusal("--reasoning-parser chooses the marks of a think block", "reasoning-config="),
    Refusal(
        "replicas are separate servers, which share nothing",
        """data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-rank= data-parallel-rpc-port= data-parallel-start-rank=
        kv-events-config= kv-transfer-config=""",
        ("0",),
    ),
    Refusal(
        "data parallelism is not supported. Start one server for each replica",
        "data-parallel-size= data-parallel-size-local=",
        ("1",),
    ),
    Refusal(
        "context parallelism is not supported",
        "decode-context-parallel-size= prefill-context-parallel-size=",
        ("1",),
    ),
    Refusal("CUDA_VISIBLE_DEVICES chooses the GPUs", "device-ids=..."),
    Refusal("every user can read a command line. Set HF_TOKEN", "hf-token="),
    Refusal(
        "only transformers' formats are read",
        "config-format= tokenizer-mode=",
        ("auto", "hf", "slow"),
    ),
    Refusal("the checkpoint's config.json is read. Change it by --hf-overrides", "hf-config-path="),
    Refusal("a tokenizer's code comes from its own revision", "code-revision=", ("main",)),
    Refusal("the tokenizer is always loaded", "skip-tokenizer-init tokens-only"),
    Refusal("a model's window is always kept", "disable-sliding-window"),
    Refusal("prompts are text or token ids", "enable-prompt-embeds"),
    Refusal("log-probabilities are the model's own", "logprobs-mode=", ("raw_logprobs",)),
    Refusal("replies have the role `assistant`", "response-role=", ("assistant",)),
    Refusal("templates get content as text", "chat-template-content-format=", ("auto", "string")),
    Refusal("requests cannot bring a template. Use --chat-template", "trust-request-chat-template"),
    Refusal("a stream reports usage if `stream_options` asks", "enable-force-include-usage"),
    Refusal("replies carry no watermark", "watermark-config="),
    Refusal(
        "code written for vLLM cannot be loaded",
        """additional-config= io-processor-plugin= logits-processor-pattern= logits-processors=...
        middleware= reasoning-parser-plugin= scheduler-cls= tool-parser-plugin= worker-cls=
        worker-extension-cls=""",
        ("auto",),
    ),
)


def names(flags: str) -> list[str]:
    return [flag.partition("=")[0] for flag in flags.split()]


def refusal_of(name: str) -> Refusal | None:
    return next((row for row in REFUSED if name in names(row.flags)), None)


def arities() -> dict[str, Literal["switch", "one", "many"]]:
    return {
        flag.partition("=")[0]: "many" if "..." in flag else "one" if "=" in flag else "switch"
        for flag in _all_flags()
    }


def _all_flags() -> Iterator[str]:
    for flags in ("task=", *IGNORED.values(), *(row.flags for row in REFUSED)):
        yield from flags.split()
