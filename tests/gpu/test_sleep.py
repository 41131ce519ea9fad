import pytest
import torch

from tests.kernels.driving import requests_of
from tests.tiny import make_checkpoint
from tests.training.sleeping import generate, sleep, start, wake

pytestmark = pytest.mark.gpu

CACHE_BYTES = 1 << 30


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_gpu_and_new_graphs_give_the_same_tokens(tmp_path, device, level):
    make_checkpoint(tmp_path, hidden_size=1024, intermediate_size=8192, num_hidden_layers=4)
    model = start(tmp_path, device, kernels="triton", kv_cache_memory_bytes=CACHE_BYTES)
    weight_bytes = sum(tensor.nbytes for _, tensor in model.runner.model.named_tensors())
    requests = requests_of(5, 21, wanted=20)
    replies = generate(model.runner, requests)
    asleep = []
    for _ in range(3):
        awake = torch.cuda.memory_reserved()
        sleep(model, level)
        asleep.append(torch.cuda.memory_reserved())
        assert awake - asleep[-1] > 0.95 * CACHE_BYTES + 0.8 * weight_bytes
        wake(model, level)
        assert model.runner.graphs.sizes
        assert generate(model.runner, requests) == replies
    assert asleep[2] <= asleep[1]
