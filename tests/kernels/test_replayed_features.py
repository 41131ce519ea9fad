"""Adapters and encoders through Triton's kernels, graphs and overlap, against eager torch."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from aioinfer.checkpoint.adapter.spec import AdapterSpec, LowRankPair, sha256_of
from aioinfer.machine.device import Device
from aioinfer.models.registry import manifest_of
from aioinfer.specs.messages import SECOND_SEGMENT, Admission, SamplingParams, Step
from tests.kernels.driving import GREEDY, Request, generate, packed, start
from tests.kernels.replaying import ReplayDevice
from tests.kernels.shapes import BERT, TINY

pytestmark = pytest.mark.offline

ENCODER = replace(
    BERT,
    vocab_size=259,
    hidden_size=64,
    depth=2,
    mlp_size=96,
    heads=4,
    head_dim=16,
    max_length=32,
    head=None,
    labels=0,
)
# Each step's swaps, and its rows' slots. A slot changes hands while the step before is in flight.
STEPS = [([(0, 1), (1, 2)], [0, -1, 1]), ([], [-1, -1, -1]), ([(0, 2)], [0, 0, -1])]
LENGTHS = [11, 3, 5]


def random_adapter(spec, file, rank):
    sizes = manifest_of(spec).adaptable
    tensors = {f"{name}.down": torch.randn(rank, size[1]) for name, size in sizes.items()}
    tensors |= {f"{name}.up": torch.randn(size[0], rank) for name, size in sizes.items()}
    save_file(tensors, file)
    pairs = {name: LowRankPair(f"{name}.down", f"{name}.up", 0.02) for name in sizes}
    sha256 = sha256_of(file)
    return AdapterSpec(file=str(file), sha256=sha256, rank=rank, pairs=pairs, on_backbone=False)


def launch(runner):
    def prompt(_, length):
        tokens = np.arange(length, dtype=np.int32)
        return tokens + (tokens > 2) * np.int32(SECOND_SEGMENT * (not runner.limits.blocks))

    blocks = packed([(row, 0, row) for row in range(3)])
    for swaps, slots in STEPS:
        admitted = [
            Admission(row, 0, LENGTHS[row], 0, 0, GREEDY, 0, slot, "mean")
            for row, slot in enumerate(slots)
        ]
        step = Step(admitted, blocks, b"", packed(range(3)), packed(LENGTHS), 0, swaps)
        runner.forward(step, prompt)
        yield runner.sample(step)


@pytest.mark.parametrize("spec", [TINY, ENCODER], ids=["decoder", "encoder"])
def test_vectors_with_adapters_that_change_slots(spec, tmp_path):
    adapters = {n: random_adapter(spec, tmp_path / f"{n}.safetensors", 9 // n) for n in (1, 2)}
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 1 << 16}
    sizes |= {"dtype": "float32", "enable_lora": True, "max_loras": 2}
    eager, device = start(spec, None, Device(), **sizes), ReplayDevice()
    with device.active():
        graphed = start(spec, None, device, **sizes)
        device.synchronize()
    for runner in eager, graphed:
        for id, adapter in adapters.items():
            runner.adapters.read(id, adapter)
    with device.active():
        found = list(launch(graphed))
        device.synchronize()
    found, expected = (
        np.array([np.frombuffer(each.wait().vectors, np.float32) for each in results])
        for results in (found, launch(eager))
    )
    assert device.replays == len(STEPS)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len({line[:4].round(2).tobytes() for line in expected}) == len(STEPS)


def test_drafts_tried_in_overlapped_graphs_give_the_plain_tokens(llama):
    sampling = SamplingParams(temperature=0.5, allowed_bits=b"\6")
    request = Request([1, 2, 2, 1, 1, 2], 24, sampling)
    [plain] = generate(llama.start(Device()), [request])
    admission = Admission(0, 0, 6, 0, 2**63, sampling)
    blocks, rows = packed([(0, n, n) for n in range(3)]), packed([0])
    steps = [Step([admission], blocks, b"", rows, packed([6]), 1, drafting=True)]
    steps += [Step([], b"", b"", rows, packed([4]), 1, decodes=1, drafting=True)] * 5
    device, pending = ReplayDevice(), []
    with device.active():
        how = {"method": "ngram", "prompt_lookup_min": 1}
        runner = llama.start(device, speculative_config=how, max_num_batched_tokens=8)
        for step in steps:  # all launched before any result is read
            runner.forward(step, lambda *_: np.array(request.prompt, np.int32))
            pending.append(runner.sample(step))
        device.synchronize()
    tokens = [token for each in pending for token in each.wait().tokens[0]]
    assert tokens == plain[: len(tokens)] and len(steps) < len(tokens) < 21
