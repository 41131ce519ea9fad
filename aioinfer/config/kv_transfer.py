"""vLLM's `--kv-transfer-config`, where it asks for offloading to host memory or to files."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from aioinfer.base.units import GIB
from aioinfer.errors import ConfigError

_TIER_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")


class KVTransferConfig(Struct, frozen=True):
    """The values for --kv-offloading-size and --kv-offloading-dir."""

    host_gib: float = 0
    folder: str | None = None


# vLLM's other keys tune its threads and chunks, and are ignored.
class _Tier(Struct):
    type: str
    root_dir: str | None = None
    access_mode: Literal["readwrite"] = "readwrite"


class _Offloading(Struct):
    spec_name: str = _TIER_SPECS[0]
    cpu_bytes_to_use: Annotated[float, Meta(ge=0, le=2**50)] = 0
    root_dir: str | None = None
    secondary_tiers: list[_Tier] = []
    access_mode: Literal["readwrite"] = "readwrite"


class _Connector(Struct):
    kv_role: Literal["kv_both"] = "kv_both"
    kv_connector_extra_config: _Offloading = msgspec.field(default_factory=_Offloading)


def parse_kv_transfer_config(stated: dict[str, Any]) -> KVTransferConfig:
    if stated.get("kv_connector") != "OffloadingConnector":
        raise ConfigError(
            "--kv-transfer-config cannot be used: no cache is sent straight to another server, so "
            "prefill cannot be disaggregated. The only kv_connector is OffloadingConnector."
        )
    try:
        extra = msgspec.convert(stated, _Connector, strict=False).kv_connector_extra_config
    except msgspec.ValidationError as error:
        raise ConfigError(f"--kv-transfer-config cannot be used: {error}.") from None
    if extra.spec_name not in _TIER_SPECS:
        raise ConfigError(
            f"--kv-transfer-config has the spec_name {extra.spec_name!r}, and it must be one of "
            f"{', '.join(_TIER_SPECS)}."
        )
    tiers = extra.secondary_tiers
    if extra.spec_name == "FSOffloadingSpec":
        tiers = [*tiers, _Tier("fs", extra.root_dir)]
    if len(tiers) > 1 or any(tier.type != "fs" or not tier.root_dir for tier in tiers):
        raise ConfigError(
            "--kv-transfer-config takes one tier beyond host memory, as in "
            '{"type": "fs", "root_dir": "/mnt/kv"}.'
        )
    if not (tiers or extra.cpu_bytes_to_use):
        raise ConfigError("--kv-transfer-config needs cpu_bytes_to_use, or a tier of type fs.")
    return KVTransferConfig(extra.cpu_bytes_to_use / GIB, tiers[0].root_dir if tiers else None)
