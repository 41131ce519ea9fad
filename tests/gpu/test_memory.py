"""By the card's own count, so nothing else may allocate on it meanwhile."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aioinfer.machine.device import CudaDevice
from aioinfer.specs.messages import SamplingParams
from tests.kernels.driving import generate, requests_of, start
from tests.kernels.shapes import spec

pytestmark = pytest.mark.gpu

SHARE = 0.5
DEEP = spec(128_256, 2048, 8192, 16, 8, 128, 8192, depth=32)  # a graph's size grows with depth


def serve_and_print_free_memory():
    runner = start(DEEP, None, CudaDevice(0), kernels="triton", gpu_memory_utilization=SHARE)
    assert runner.graphs.sizes[-1] == 2048
    generate(
        runner, requests_of(4000, *range(1, 40), *[8] * 300, samplings=[SamplingParams(top_p=0.9)])
    )
    print(torch.cuda.mem_get_info()[0])  # torch's cache still holds its peak


def test_a_server_stays_inside_its_share_and_uses_it():
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    program = f"import {__name__} as test; test.serve_and_print_free_memory()"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    used = free - int(output.split()[-1])
    assert min(SHARE * total, free) - (2 << 30) < used <= SHARE * total
