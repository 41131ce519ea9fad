"""A script with no `__main__` guard, in a process of its own."""

import json
import os
import signal
import subprocess
import sys

import psutil

from tests import reference
from tests.servers import ROOT, is_gone, wait_for

SCRIPT = """
import atexit, sys, threading, time
import aioinfer
assert not {"aiohttp", "msgspec", "numpy", "torch"} & {*sys.modules}

from aioinfer import LLM, SamplingParams
assert "torch" not in sys.modules

llm = LLM(sys.argv[1], dtype="float32", tensor_parallel_size=2)

def refuse(_):
    raise RuntimeError("can't create new thread at interpreter shutdown")

atexit.register(setattr, threading.Thread, "start", refuse)  # as Python 3.12 does
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print(llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs[0].token_ids, flush=True)
params.max_tokens = 30_000

class Waiting(aioinfer.base.bar.Bar):  # so that Ctrl-C always comes at the same place
    def update(self, _):
        if llm._model.engine._backlog().running:
            print("running", flush=True)
            while True:
                time.sleep(0.01)

llm.generate(["a"] * 100_000, params, use_tqdm=Waiting)
"""


def test_ctrl_c_leaves_nothing_behind(tiny):
    script = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tiny.folder],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with script:
        try:
            assert json.loads(script.stdout.readline()) == reference.greedy(tiny, [1, 2, 3], 8)
            [worker] = psutil.Process(script.pid).children(recursive=True)
            assert script.stdout.readline() == b"running\n"
            os.killpg(script.pid, signal.SIGINT)  # as a terminal does
            log = script.communicate(timeout=120)[1].decode()
        finally:
            script.kill()
    assert script.returncode == -signal.SIGINT
    assert log.count("Traceback") == 1 and log.endswith("KeyboardInterrupt\n"), log
    wait_for(lambda: is_gone(worker))
