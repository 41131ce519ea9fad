"""vLLM's flags that are not fields of `Config`: other names, and ignored, missing and refused ones.

The tables write `name` for a switch, `name=` for a flag with one value and `name=...` for one with
several. `name=a|b` lists the values that ask for what happens anyway, as `None` and a switch that
is off always do. When a feature arrives, give `Config` its fields and delete its row.
"""

from typing import Literal, NamedTuple


class Alias(NamedTuple):
    name: str
    keys: tuple[str, ...] = ()
    inverted: bool = False


ALIASES = {
    "device-memory-utilization": Alias("gpu-memory-utilization"),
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

KEY_ALIASES = {
    "attention-config.backend": Alias("attention-backend"),
    "reasoning-config.reasoning_parser": Alias("structured-outputs-config", ("reasoning_parser",)),
}
"""The keys of vLLM's JSON flags that stand for one of our flags."""

IGNORED_KEYS = (
    "additional-config.decode_backend",
    "additional-config.gdn_prefill_backend",
    "additional-config.kda_prefill_backend",
    "additional-config.kda_prefill_conv",
    "quantization-config.linear.activation",
    "quantization-config.moe.activation",
)
"""These keys of flags that are otherwise refused only choose among vLLM's kernels."""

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
    "kv-cache-dtype": {"fp8_ds_mla": "fp8"},
    "max-model-len": {"auto": "None", "-1": "None"},
    "max-logprobs": {"-1": "1M"},
    "load-format": dict.fromkeys(
        ("hf", "fastsafetensors", "instanttensor", "mistral", "runai_streamer"), "safetensors"
    ),
    "log-level": {"trace": "debug", "warn": "warning", "critical": "error"},
    "quantization": dict.fromkeys(("fp8_per_block", "fp8_per_channel", "fp8_per_tensor"), "fp8"),
    "reasoning-parser": {"": "auto", "none": "auto"},
    "tool-call-parser": {"": "auto", "none": "auto"},
}

SHORTS = {
    "O": "optimization-level",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "pcp": "prefill-context-parallel-size",
    "sc": "speculative-config",
}

OTHER_COMMANDS = {
    "chat": "The server has a chat page at /, and `vllm chat` can talk to it",
    "collect-env": "`aioinfer doctor --json` describes the machine",
    "complete": "Send a request to /v1/completions, as `vllm complete` does",
    "download-kernels": "Kernels are compiled at the first start",
    "launch": "Prompts are rendered by the server that answers them",
    "preload": "Weights are read at each start",
    "snapshot": "A running server cannot be saved",
}
"""vLLM's commands that are not here, and what to do instead."""

MISTRAL_FLAGS = ("config-format", "load-format", "tokenizer-mode")
"""Set to `mistral`, these flags ask for Mistral's own files. We read transformers' instead."""

ADOPTED = {
    "--nnodes, --node-rank, --master-addr and --master-port follow from these": """
        data-parallel-address= data-parallel-rpc-port= data-parallel-size-local=
        data-parallel-start-rank=""",
}
"""`cli/data_parallel.py` turns these flags into ours."""

IGNORED = {
    "what is always on": """
        async-scheduling enable-chunked-prefill enable-offline-docs enable-prompt-tokens-details
        enable-request-id-headers enable-server-load-tracking enable-tokenizer-info-endpoint
        numa-bind scheduler-reserve-full-isl""",
    "processes": """
        api-server-count= cpu-distributed-timeout-seconds= disable-custom-all-reduce
        disable-frontend-multiprocessing distributed-executor-backend= distributed-timeout-seconds=
        enable-shm-tensor-arena engine-use-ray fail-on-environ-validation ray-workers-use-nsight
        renderer-num-workers= tokenizer-pool-extra-config= tokenizer-pool-size=
        tokenizer-pool-type= watchdog-config= worker-use-ray""",
    "memory": """
        disable-hybrid-kv-cache-manager enable-cumem-allocator enable-extensible-kv-cache
        kv-sharing-fast-prefill preemption-mode= prefix-cache-retention-interval=
        prefix-caching-hash-algo= prefix-match-unit= swa-bounded-replay swap-space=
        use-v2-block-manager watermark=""",
    "scheduling": """
        async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        disable-async-output-proc enable-dbo long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-long-partial-prefills= max-num-partial-prefills=
        max-num-scheduled-tokens= multi-step-stream-outputs num-lookahead-slots=
        num-scheduler-steps= performance-mode= pp-microbatch-min-tokens= prefill-schedule-interval=
        scheduler-delay-factor= stream-interval= ubatch-size= enable-prefill-hold
        prefill-hold-max-wait= prefill-hold-ttft-weight=""",
    "batch files": "max-inflight= output-tmp-dir=",
    "kernels": """
        attention-config= compilation-config= cuda-graph-sizes=...
        cudagraph-capture-sizes=... disable-cascade-attn enable-batch-sharded-sampling
        enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp engram-config=
        guided-decoding-backend= ir-op-priority= jit-monitor-mode= jit-monitor-verbose
        kernel-config= linear-backend= max-context-len-to-capture= max-cudagraph-capture-size=
        max-seq-len-to-capture= monokernel optimization-level=
        sparse-indexer-topk-backend= use-fp64-gumbel""",
    "loading": """
        allow-deprecated-quantization ignore-patterns=... max-parallel-loading-workers=
        model-loader-extra-config= pt-load-map-location= safetensors-load-strategy=
        safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
        release-weight-page-cache shuffle-safetensors-files use-tqdm-on-load""",
    "adapters": """
        enable-lora-bias fully-sharded-loras lora-dtype= lora-extra-vocab-size=
        lora-split-k-reduction= max-expert-lora-rank= max-lora-cls-labels=
        specialize-active-lora""",
    "experts": """
        all2all-backend= enable-ep-weight-filter eplb-config= expert-placement-strategy=
        all2all-timeout-seconds= moe-backend=""",
    "recurrent layers": """
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
        gdn-prefill-backend= kda-decode-backend= kda-prefill-backend= mamba-backend=
        mamba-block-size= mamba-cache-dtype= mamba-cache-mode= mamba-cache-philox-rounds=
        mamba-prefill-backend= mamba-ssm-cache-dtype= mamba-ssu-algorithm= replayssm-buffer-len=
        use-replayssm""",
    "images, audio and video": """
        disable-chunked-mm-input disable-mm-preprocessor-cache ec-manager-config=
        encoder-cache-size= interleave-mm-strings mm-device-do-normalize
        mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode=
        mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-encoder-fp8-scale-save-every-wrap mm-processor-device= mm-shm-cache-buffer-name=
        mm-shm-cache-max-object-size-mb= mm-tensor-ipc= skip-mm-profiling
        video-pruning-method= video-pruning-rate=""",
    "decode context parallelism": """
        cp-kv-cache-interleave-size= dcp-comm-backend= dcp-kv-cache-interleave-size=
        dcp-q-replicate""",
    "KV cache offloading": """
        kv-offloading-backend= max-async-kv-loads-per-step= max-num-inflight-kv-loads=""",
    "details of a feature that is missing or refused": """
        cohere-format= cohere-is-reasoning-model collect-detailed-traces=... cpu-offload-params=...
        data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds=
        data-parallel-supervisor-port= disable-nccl-for-dp-synchronization
        dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-sync-interval= elastic-ep-max-dp-size= enable-log-deltas
        kv-cache-metrics-sample= offload-backend= offload-num-in-group= offload-params=...
        offload-prefetch-step= endpoint-plugin-stop-timeout= url=""",
    "sleep mode, which is always available": """
        enable-nccl-comm-suspend enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names=...""",
    "HTTP and logs": """
        aggregate-engine-logging disable-access-log-for-endpoints= h11-max-header-count=
        h11-max-incomplete-event-size= log-error-stack show-hidden-metrics-for-version=""",
}
"""These flags tune what is not here, or ask for what happens anyway. One notice names them."""

MISSING = {
    "all weights stay on the device, and must fit there": "cpu-offload-gb=0 offload-group-size=0",
    "--kv-cache-memory-bytes sizes the KV cache": "num-gpu-blocks-override=",
    "an FP8 KV cache's scales are not calibrated": "calculate-kv-scales",
    "--max-num-seqs is the one limit on running sequences": "max-num-active-seqs=",
    "each rank runs on its GPU's NUMA node": "numa-bind-cpus=... numa-bind-nodes=...",
    "every rank holds a slice of every expert": """
        enable-elastic-ep enable-eplb enable-expert-parallel""",
    "--max-restarts is what replaces a failed rank": """
        enable-fault-tolerance fault-tolerance-config=""",
    "vLLM's NCCL transfer pickles values and needs vllm in the trainer, so /update_weights takes a "
    "folder instead": "weight-transfer-config=",
    "an image is sent as its file, and the vision encoder takes no adapter": """
        default-mm-loras= enable-mm-embeds enable-tower-connector-lora mm-tensor-refs-config=""",
    "an adapter of embeddings, of the head or of experts is refused": """
        enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras""",
    "only a tool's own `strict` and `tool_choice` constrain a call": "tool-strict-level=auto",
    "disabled thinking turns off the template's switch, or asks for its lowest effort": """
        anthropic-disabled-thinking-effort=auto""",
    "replies have no such field": """
        aux-output-config= enable-return-routed-experts
        fingerprint-mode=none fingerprint-value= per-request-spec-decode-metrics=none
        return-sampling-mask""",
    "every start reads the weights from the checkpoint's files": "model-share-config=",
    "`batch` opens no port, so it has no /metrics": "enable-metrics",
    "a chat's prompt is always rendered from its messages": "enable-prompt-token-ids",
    "requests cannot force a reply's tokens": "enable-trace-replay",
    "there is no /render or /derender": "enable-scale-out",
    "only HTTP is served": "grpc-port=",
    "--max-body-bytes is the limit on /tokenize": "max-tokenize-tokens=",
    "/docs and /openapi.json are always served": "disable-fastapi-docs",
    "a new certificate takes a restart": "enable-ssl-refresh",
    "no profiles are made": "enable-layerwise-nvtx-tracing profiler-config=",
    "/metrics has a fixed set of metrics and buckets": """
        cudagraph-metrics custom-histogram-buckets= enable-mfu-metrics kv-cache-metrics""",
    "replies and steps are never logged": "enable-log-outputs enable-logging-iteration-details",
    "calls and thoughts are read in the format that the chat template writes": """
        reasoning-parser-plugin= tool-parser-plugin=""",
    "a model's window is always kept": "disable-sliding-window",
    "--log-level and --log-format set up the log": "log-config-file= logging-config=",
}
"""These flags ask for a missing feature, without which replies are still right. Each warns."""

REFUSED = {
    "an adapter is applied whole": "lora-target-modules=...",
    "all adapters share the model's RoPE": "long-lora-scaling-factors=...",
    "a checkpoint's config says how it is quantized, and `-q fp8` has no settings": """
        quantization-config= quantization-param-path=""",
    "every layer's KV cache has the same type": "kv-cache-dtype-skip-layers=...",
    "a draft model has its target's -tp": "speculative-draft-tensor-parallel-size=1",
    "clients run their own tools": "tool-server=",
    "--reasoning-parser chooses the marks of a think block": "reasoning-config=",
    "a request's effort becomes the nearest level that the template has": "reasoning-effort-map=",
    "encoders run in the server that uses their output": "ec-transfer-config=",
    "cache events are not published": "ec-events-config= kv-events-config=",
    "-dp serves all replicas behind one port. Past that, use a router": """
        data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb
        data-parallel-rank=0""",
    "prefill context parallelism is not supported": "prefill-context-parallel-size=1",
    "CUDA_VISIBLE_DEVICES or --devices chooses the GPUs": "device-ids=...",
    "every user can read a command line. Set HF_TOKEN": "hf-token=",
    "only transformers' formats are read": "config-format=auto|hf|mistral",
    "the checkpoint's config.json is read. Change it by --hf-overrides": "hf-config-path=",
    "a tokenizer's code comes from its own revision": "code-revision=main",
    "the tokenizer is always loaded": "skip-tokenizer-init tokens-only",
    "prompts are text or token ids": "enable-prompt-embeds mm-encoder-only",
    "diffusion models are not supported": "diffusion-config=",
    "a request rules tokens out, by `logit_bias` or `allowed_token_ids`": "masked-token-ids=...",
    "replies have the role `assistant`": "response-role=assistant",
    "requests cannot bring a template. Use --chat-template": "trust-request-chat-template",
    "replies carry no watermark": "watermark-config=",
    "only HTTP is served, by the server that runs the model": """
        grpc headless-client-handshake-address=""",
    "a running server cannot be saved and restored": "checkpoint-prepare-on-startup",
    "code written for vLLM cannot be loaded": """
        additional-config= io-processor-plugin= logits-processor-pattern= logits-processors=...
        middleware= model-class-overrides= scheduler-cls=auto
        worker-cls=auto worker-extension-cls=""",
}
"""Ignoring these flags would give other results, or another service, than was asked for."""

Arity = Literal["switch", "one", "many"]
Verdict = Literal["adopted", "ignored", "missing", "refused"]

_TABLES: dict[Verdict, dict[str, str]] = {
    "adopted": ADOPTED,
    "ignored": IGNORED,
    "missing": MISSING,
    "refused": REFUSED,
}


class ForeignFlag(NamedTuple):
    name: str
    arity: Arity
    harmless: tuple[str, ...]
    verdict: Verdict
    reason: str


def foreign_flags() -> list[ForeignFlag]:
    return [
        ForeignFlag(*_read(flag), verdict, reason)
        for verdict, table in _TABLES.items()
        for reason, flags in table.items()
        for flag in flags.split()
    ]


def _read(flag: str) -> tuple[str, Arity, tuple[str, ...]]:
    name, equals, values = flag.partition("=")
    if values == "...":
        return name, "many", ()
    return name, "one" if equals else "switch", tuple(filter(None, values.split("|")))
