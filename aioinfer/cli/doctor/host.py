"""Checks of the host that need neither torch nor a GPU."""

import os
import resource
import shutil
from pathlib import Path

from aioinfer.actors.arena import TOKEN_BYTES, arena_tokens, create_shared_memory
from aioinfer.base.units import gib
from aioinfer.checkpoint.files import expand, read_text
from aioinfer.cli.doctor.findings import Finding
from aioinfer.cli.keys_file import parse_keys
from aioinfer.cli.listeners import bind
from aioinfer.config.server import Config
from aioinfer.machine import toolchain
from aioinfer.runner.disk.folder import check_folder

_MIB = 1 << 20
# Without peer-to-peer, NCCL takes about 10 MiB for each neighbour, channel and group.
_NCCL_PER_RANK = 128 * _MIB


def port(config: Config) -> Finding:
    with bind(config) as listener:
        address = listener.getsockname()
        if config.uds is None:
            return Finding("ok", f"Port {address[1]} on {config.host} is free.")
        Path(address).unlink()  # while we still listen, so that it is no server's socket
        return Finding("ok", f"The socket {address} is free.")


def keys_file(path: str) -> Finding:
    keys = parse_keys(read_text(path, "--keys-file"), path)
    admins = sum(key.admin for key in keys)
    return Finding("ok", f"{path} has {len(keys)} key(s), and {admins} may administer.")


def kv_folder(parent: str, max_gib: float) -> Finding:
    check_folder(parent)
    free = shutil.disk_usage(expand(parent)).free
    return Finding(
        "ok", f"{parent} can be written, has {gib(free)} free, and may take {max_gib:g} GiB."
    )


def shared_memory(config: Config, on_gpu: bool) -> Finding:
    os.close(create_shared_memory())
    free = shutil.disk_usage("/dev/shm").free
    token_bytes = TOKEN_BYTES * config.data_parallel_size  # each replica has an arena
    prompts = token_bytes * arena_tokens(config.max_model_len or 0)
    detail = f"/dev/shm has {free // _MIB:,} MiB free. Prompts take {prompts // _MIB} MiB"
    nccl = 0
    pixels = token_bytes * arena_tokens(config.max_model_len or 0, has_images=True)
    detail += f" ({pixels // _MIB} MiB for a model that sees)"
    if on_gpu and config.world_size > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        nccl = config.devices_per_host * _NCCL_PER_RANK
        detail += f", and NCCL may take about {nccl // _MIB:,} MiB"
    if free >= pixels + nccl:
        return Finding("ok", f"{detail}.")
    size = f"{(prompts + nccl >> 30) + 1}g"
    cure = f"Run `mount -o remount,size={size} /dev/shm`, or in Docker pass --shm-size={size}."
    return Finding("failed" if free < prompts else "warning", f"{detail}.", cure)


def memlock(config: Config, on_gpu: bool, root: Path = Path("/")) -> Finding:
    """CUDA's pinned memory is exempt from the limit. What NCCL registers for RDMA is not."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "Locked memory is unlimited.")
    detail = f"Locked memory is limited to {limit >> 10:,} KiB"
    if not (on_gpu and config.world_size > 1 and any(root.glob("sys/class/infiniband/*"))):
        return Finding("ok", f"{detail}, which matters only to NCCL over InfiniBand or RoCE.")
    return Finding(
        "warning",
        f"{detail}, and NCCL locks more if it uses this host's InfiniBand or RoCE cards.",
        "Set LimitMEMLOCK=infinity, run `ulimit -l unlimited`, or in Docker pass "
        "--ulimit memlock=-1.",
    )


def compiler(config: Config, on_gpu: bool) -> Finding:
    if not on_gpu or config.kernels == "torch":
        return Finding("skipped", "Triton will compile nothing.")
    toolchain.require_compiler()
    return Finding("ok", "Triton has a C compiler and Python's headers.")
