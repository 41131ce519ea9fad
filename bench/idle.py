"""Waits for a server to have nothing in hand, so that what it still holds can be measured."""

import asyncio
import re

import aiohttp
import psutil

from aioinfer.capacity.client import ServerError

_BUSY = re.compile(r"^(vllm:(?:num_requests_\w+|kv_cache_usage_perc))\S* (?!0\.0$)(.*)", re.M)


async def until_idle(url: str, process: psutil.Process, within: float = 30) -> str:
    """Until no request runs, every block is back and every client is gone. Returns its metrics."""
    port, held = int(url.rpartition(":")[2]), ["/metrics does not answer"]
    try:
        async with asyncio.timeout(within):
            while True:
                async with aiohttp.request("GET", f"{url}/metrics") as response:
                    metrics = await response.text()
                await asyncio.sleep(0.05)  # for that connection to close
                sockets = [each for each in process.net_connections("tcp") if each.raddr]
                held = [f"{name} is {value}" for name, value in _BUSY.findall(metrics)]
                held += ["a connection is open"] * any(each.laddr[1] == port for each in sockets)
                if not held:
                    return metrics
    except TimeoutError:
        what = ", and ".join(held)
        raise ServerError(f"{within:g} s after the last request, {what}") from None
