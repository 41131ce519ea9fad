"""Models with recurrent layers, through the scheduler and the runner, against transformers."""

import pytest

from tests.models.hybrid.making import HYBRIDS, ODD_HYBRIDS, make_fp8, make_hybrid, make_multimodal
from tests.models.test_parity import Rig, assert_equal, random_prompts


@pytest.mark.parametrize("name", HYBRIDS)
def test_alone_batched_cached_chunked_and_preempted(name, tmp_path):
    model = make_hybrid(tmp_path, name)
    *prompts, long = random_prompts(1, 17, 16, 33, 3, 150)
    rig = Rig(tmp_path)
    assert_equal(rig.run([long], 12), model)
    assert_equal(outputs := rig.run([*prompts, long], 12), model)
    assert list(outputs)[-1].cached_tokens == 144

    chunked = {"block_size": 4, "max_num_batched_tokens": 21}  # chunks for both kinds of kernel
    assert_equal(Rig(tmp_path, **chunked).run([prompts[3], long], 4), model)

    rig = Rig(tmp_path, cache_tokens=100, **chunked)
    assert_equal(rig.run(prompts[:3], 80), model)
    assert rig.stats.preemptions


@pytest.mark.parametrize("name", ODD_HYBRIDS)
def test_the_other_switches(name, tmp_path):
    model = make_hybrid(tmp_path, name)
    assert_equal(Rig(tmp_path, max_num_batched_tokens=24).run(random_prompts(3, 40), 4), model)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.8-moe"])
def test_the_language_model_of_a_multimodal_checkpoint(name, tmp_path):
    model = make_multimodal(tmp_path, name)
    assert_equal(Rig(tmp_path).run(random_prompts(40, 7), 4), model)


@pytest.mark.parametrize("name", HYBRIDS)
def test_fp8_in_blocks(name, tmp_path):
    model = make_fp8(tmp_path, name)
    assert_equal(Rig(tmp_path).run(random_prompts(40, 7), 4), model)
