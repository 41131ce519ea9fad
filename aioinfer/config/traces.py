"""Reads `--otlp-traces-endpoint`, without importing OpenTelemetry."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple
from urllib.parse import urlsplit

from aioinfer.errors import ConfigError

_HTTP_PATH = "/v1/traces"
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Collector(NamedTuple):
    endpoint: str
    is_grpc: bool

    @property
    def exporter(self) -> str:
        """The name of the module that has the `OTLPSpanExporter` for this protocol."""
        protocol = "grpc" if self.is_grpc else "http"
        return f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter"

    def is_installed(self) -> bool:
        try:
            return find_spec(self.exporter.rpartition(".")[0]) is not None
        except ModuleNotFoundError:  # a parent package is missing
            return False


def read_collector(endpoint: str, environment: Mapping[str, str]) -> Collector:
    """The default protocol is gRPC, as in vLLM, unless the URL has a path, which gRPC cannot."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_valid = url.hostname and url.port != 0 and url.scheme in ("", "grpc", "http", "https")
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(
            "--otlp-traces-endpoint must be a URL, such as grpc://localhost:4317 or "
            f"http://localhost:4318{_HTTP_PATH}."
        )
    has_path = bool(url.path.strip("/"))
    stated = next(filter(environment.get, _PROTOCOL_VARIABLES), None)
    default_protocol = "http/protobuf" if has_path else "grpc"
    protocol = environment[stated].strip() if stated else default_protocol
    if protocol == "grpc":  # the SDK takes http:// to mean gRPC without TLS
        return Collector(
            url._replace(scheme="http").geturl() if url.scheme == "grpc" else endpoint, True
        )
    if protocol != "http/protobuf":
        raise ConfigError(f"{stated} must be grpc or http/protobuf, not {protocol!r}.")
    if not url.scheme.startswith("http"):
        raise ConfigError("For OTLP over HTTP, --otlp-traces-endpoint needs http:// or https://.")
    return Collector(endpoint if has_path else url._replace(path=_HTTP_PATH).geturl(), False)
