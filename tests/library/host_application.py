"""Another server, which opens a model in its start-up hook. It prints what it saw, as JSON."""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
from aiohttp import ClientSession, web

import aioinfer

GREEDY = {"temperature": 0, "ignore_eos": True}


def belongings():
    """All that a guest could take or change, and should give back."""
    gc.collect()
    files = []
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files.append(str(fd.readlink()))
    threads = [each.name for each in threading.enumerate() if not each.name.startswith("asyncio")]
    return {
        "children": len(psutil.Process().children()),
        "files": sorted(files),
        "threads": sorted(threads),
        "environment": sorted(name for name in os.environ if name.startswith(("NCCL", "GLOO"))),
        "signals": [id(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM)],
        "interpreter": [gc.isenabled(), sys.getswitchinterval(), repr(sys.excepthook)],
        "shared memory": "/dev/shm/aioinfer" in Path("/proc/self/maps").read_text(),
    }


async def serve(model, ranks, visit):
    async def hook(site):
        async with aioinfer.open(model, pipeline_parallel_size=ranks, dtype="float32") as llm:
            opened.append(llm)
            yield

    async def answer(request):
        reply = await opened[0].generate([1, 2, 3], max_tokens=8, **GREEDY)
        return web.json_response(reply.choices[0].token_ids)

    site, opened = web.Application(), []
    site.cleanup_ctx.append(hook)
    site.router.add_get("/", answer)
    runner = web.AppRunner(site)
    try:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return await visit(opened[0], f"http://127.0.0.1:{runner.addresses[0][1]}")
    except aioinfer.FaultError as error:
        return str(error)
    finally:
        await runner.cleanup()


async def ask(llm, url):
    async with ClientSession() as client, client.get(url) as response:
        return [len(psutil.Process().children()), await response.json()]


async def kill_a_rank(llm=None, url=None):
    while not (children := psutil.Process().children()):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    children[0].kill()


async def kill_mid_stream(llm, url):
    async for piece in llm.generate("a", max_tokens=30_000, **GREEDY):
        if piece.token_ids and llm.problem is None:
            await kill_a_rank()


async def main(model):
    seen = {"before": belongings()}
    killer = asyncio.create_task(kill_a_rank())
    seen["died in the hook"] = await serve(model, 2, ask)
    await killer
    seen["died serving"] = await serve(model, 2, kill_mid_stream)
    with suppress(TimeoutError):
        await asyncio.wait_for(serve(model, 2, ask), 0.5)
    seen["served"] = await serve(model, 4, ask)
    for _ in range(100):  # threads that were told to end may take a moment
        await asyncio.sleep(0.2)
        if belongings() == seen["before"]:
            break
    print(json.dumps(seen | {"after": belongings()}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
