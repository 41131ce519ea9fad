"""The settings of a server: where it listens, whom it admits and what it logs."""

from typing import Annotated, Literal

from aioinfer.config.fields import Count, Seconds, between, flag
from aioinfer.config.model import ModelConfig


class Config(ModelConfig, frozen=True, kw_only=True):
    """Everything that a command line sets: a model's settings, and then the server's own."""

    host: Annotated[str, flag("server", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, between(0, 65535), flag("server", "The port to listen on; 0 picks a free one.")
    ] = 8000
    uds: Annotated[
        str | None, flag("server", "A Unix socket to listen on, in place of host and port.")
    ] = None
    root_path: Annotated[
        str | None, flag("server", "The prefix under which a proxy shows this server.")
    ] = None
    sse_keep_alive_interval: Annotated[
        float,
        between(0, 10**6),
        flag("server", "Seconds of silence after which a stream gets a comment. 0 is never."),
    ] = 0
    enable_force_include_usage: Annotated[
        bool, flag("server", "Put usage in every chunk of a completion's stream, asked or not.")
    ] = False
    enable_per_request_metrics: Annotated[
        bool, flag("server", "Put each request's queue time and token timings in its reply.")
    ] = False
    server_dev_mode: Annotated[
        bool,
        flag(
            "server",
            "Serve the routes that RL trainers use, such as /pause, /sleep and /update_weights. "
            "VLLM_SERVER_DEV_MODE=1 does so too.",
        ),
    ] = False
    weights_root: Annotated[
        str | None, flag("server", "The folder under which /update_weights may read.")
    ] = None
    allow_reset_prefix_cache: Annotated[
        bool,
        flag("server", "Let clients POST /reset_prefix_cache. So does VLLM_SERVER_DEV_MODE=1."),
    ] = False

    api_key: Annotated[
        tuple[str, ...],
        flag("access", "Keys that clients must send. Default: AIOINFER_API_KEY or VLLM_API_KEY."),
    ] = ()
    keys_file: Annotated[
        str | None,
        flag("access", "A YAML file of named keys, with their limits. It is read again on change."),
    ] = None
    share_prefix_cache: Annotated[
        bool,
        flag("access", "Let all keys use one prefix cache, whose hits show what others sent."),
    ] = False
    allowed_origins: Annotated[
        tuple[str, ...] | None,
        flag(
            "access",
            "The origins of the web pages that may call, or `*`. Default: pages on loopback, and "
            "any that sends a key.",
        ),
    ] = None
    allowed_methods: Annotated[tuple[str, ...], flag("access", "CORS methods.")] = ("*",)
    allowed_headers: Annotated[tuple[str, ...], flag("access", "CORS headers.")] = ("*",)
    allow_credentials: Annotated[bool, flag("access", "Allow CORS with credentials.")] = False
    ssl_certfile: Annotated[str | None, flag("access", "A PEM certificate, for HTTPS.")] = None
    ssl_keyfile: Annotated[str | None, flag("access", "The certificate's key, if separate.")] = None
    ssl_ca_certs: Annotated[
        str | None, flag("access", "The authorities that client certificates are checked against.")
    ] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], flag("access", "Client certificates: none, optional or required.")
    ] = 0
    ssl_ciphers: Annotated[str | None, flag("access", "An OpenSSL cipher list.")] = None

    max_body_bytes: Annotated[
        Count, flag("limits", "The largest request body, after decompression.")
    ] = 16 << 20
    max_audio_bytes: Annotated[
        Count, flag("limits", "The largest upload to /v1/audio/, in place of --max-body-bytes.")
    ] = 64 << 20
    max_audio_seconds: Annotated[
        Count, flag("limits", "The longest recording that /v1/audio/ transcribes.")
    ] = 3 * 3600
    responses_store_bytes: Annotated[
        int,
        between(0, 2**50),
        flag("limits", "Memory for the responses that /v1/responses stores. 0 stores none."),
    ] = 256 << 20
    client_timeout: Annotated[
        Seconds,
        flag(
            "limits", "Seconds to send a request's headers, to send its body, and to take a reply."
        ),
    ] = 75

    allow_runtime_models: Annotated[
        bool, flag("models", "Let clients add, replace and remove models while the server runs.")
    ] = False

    node_rank: Annotated[
        int, between(0, 255), flag("hosts", "This host's number. Host 0 serves HTTP.", short="-r")
    ] = 0
    master_addr: Annotated[str, flag("hosts", "Host 0's address or name on a private network.")] = (
        "127.0.0.1"
    )
    master_port: Annotated[
        int, between(0, 65535), flag("hosts", "The port at which the others join host 0.")
    ] = 29501
    headless: Annotated[bool, flag("hosts", "Changes nothing: only host 0 serves HTTP.")] = False

    shutdown_timeout: Annotated[
        float,
        between(0, 10**6),
        flag("lifecycle", "Seconds that running requests get to finish after SIGTERM."),
    ] = 30

    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], flag("logs", "The lowest level to log.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], flag("logs", "`json` writes one object on each line.")
    ] = "text"
    disable_access_log: Annotated[bool, flag("logs", "Log no line for each request.")] = False
    disable_log_stats: Annotated[bool, flag("logs", "Log no periodic throughput line.")] = False
    enable_log_requests: Annotated[
        bool, flag("logs", "Add the start of each request's body, prompt and all, to its line.")
    ] = False
    otlp_traces_endpoint: Annotated[
        str | None, flag("logs", "An OpenTelemetry collector, to get a span for each request.")
    ] = None
    max_log_len: Annotated[Count, flag("logs", "Bytes of a request's body to log.")] = 1000

    @property
    def has_keys(self) -> bool:
        """Whether clients need an API key."""
        return bool(self.api_key or self.keys_file)

    @property
    def keep_alive(self) -> float:
        """Seconds of silence after which a stream gets an SSE comment, or 0 for never.

        With restarts the default is one second, so that a restart does not look like a dead server.
        """
        return self.sse_keep_alive_interval or (1.0 if self.max_restarts else 0.0)
