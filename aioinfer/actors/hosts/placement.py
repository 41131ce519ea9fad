"""Which hosts hold which replicas.

Hosts share the ranks of all replicas equally, in order. A replica therefore lies within one host,
or spans whole hosts, of which the first leads and the others follow.
"""

from aioinfer.config.model import ModelConfig


def hosts_of(config: ModelConfig, replica: int) -> range:
    first = replica * config.world_size // config.devices_per_host
    return range(first, first + config.world_size // config.ranks_per_host)


def replicas_on(config: ModelConfig, host: int) -> range:
    first = host * config.devices_per_host // config.world_size
    return range(first, first + config.devices_per_host // config.ranks_per_host)


def leading_host(config: ModelConfig, host: int) -> int:
    """The host whose engine drives the ranks of `host`. Unless `host` follows, that is itself."""
    return hosts_of(config, replicas_on(config, host)[0])[0]
