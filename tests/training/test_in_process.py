"""A trainer and `LLM` in one process."""

import runpy

import psutil
import pytest
import torch
import torch.distributed as dist

from aioinfer import LLM, SamplingParams
from tests.multimodal.making import SeeingModel, picture
from tests.servers import ROOT
from tests.speech.making import babble, make_whisper
from tests.tiny import make_checkpoint
from tests.training.making import PROMPT, assert_made_by, make_versions
from tests.weights.checkpoints import retrained


def check_update_and_sleep(folder, other, score):
    """After an update to `other`, and again after a deep sleep, `score` is a fresh model's."""
    with LLM(other, dtype="float32") as fresh:
        expected = pytest.approx(score(fresh), abs=1e-4)
    with LLM(folder, dtype="float32") as llm:
        assert score(llm) != expected
        llm.update_weights(other)
        assert score(llm) == expected
        llm.sleep(level=2)
        llm.wake_up()
        assert score(llm) == expected


def test_the_examples_reward_rises(tmp_path):
    make_checkpoint(tmp_path)
    train = runpy.run_path(ROOT / "examples/train_in_process.py")["train"]
    rewards = train(str(tmp_path), steps=16, learning_rate=3e-3, samples=64)
    assert rewards[0] < 0.15 and max(rewards) > 0.3


def test_an_image_is_encoded_again_with_the_new_weights(tmp_path):
    SeeingModel(folder := tmp_path / "model", "smolvlm")
    other = retrained(folder)
    content = [{"type": "image_pil", "image_pil": picture(32, 32)}]
    params = SamplingParams(max_tokens=1, allowed_token_ids=[7], logprobs=0)

    def score(llm):
        [output] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
        return output.outputs[0].cumulative_logprob

    check_update_and_sleep(folder, other, score)


def test_whisper_hears_a_clip_again_with_the_new_weights(tmp_path):
    make_whisper(folder := tmp_path / "model")
    other = retrained(folder)
    prompt = {"prompt": "", "multi_modal_data": {"audio": babble(1)}}
    params = SamplingParams(max_tokens=2, allowed_token_ids=[5], logprobs=0)

    def score(llm):
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    check_update_and_sleep(folder, other, score)


def test_a_batch_invariant_rollout_after_an_update_has_a_fresh_models_bits(tmp_path):
    old, new = make_versions(tmp_path)
    keywords = {"batch_invariant": True, "dtype": "bfloat16", "max_model_len": 256}
    keywords |= {"logprobs_mode": "processed_logprobs"}
    # The tokens that the filters drop are all tied, and some of them are listed.
    params = SamplingParams(max_tokens=8, seed=1, top_k=3, top_p=0.7, logprobs=5, ignore_eos=True)

    def bits(output):
        return [[*position.items()] for position in output.outputs[0].logprobs]

    with LLM(new.folder, **keywords) as fresh:
        expected = bits(fresh.generate(PROMPT, params, use_tqdm=False)[0])
    with LLM(old.folder, **keywords) as llm:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.update_weights(new.state_dict())
        llm.wake_up()
        neighbour = SamplingParams(logprobs=20, ignore_eos=True)
        outputs = llm.generate([[4] * 77, PROMPT], [neighbour, params], use_tqdm=False)
    assert bits(outputs[1]) == expected


@pytest.mark.slow
def test_tensors_reach_two_ranks_and_a_restarted_one_beside_a_process_group(tmp_path):
    old, new = make_versions(tmp_path)
    params = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True, seed=0)

    def gathered():
        for name, weight in new.state_dict().items():
            dist.broadcast(whole := weight.clone(), src=0)
            yield name, whole

    def check(llm):
        [output] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0].outputs
        logprobs = [x[id].logprob for id, x in zip(output.token_ids, output.logprobs, strict=True)]
        assert_made_by(new, PROMPT, output.token_ids, logprobs)
        assert [span.version for span in output.weight_versions] == ["1"]

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    others = psutil.Process().children()
    try:
        with LLM(old.folder, dtype="float32", tensor_parallel_size=2, max_restarts=1) as llm:
            llm.update_weights(gathered())
            check(llm)
            children = [each for each in psutil.Process().children() if each not in others]
            [worker] = [each for each in children if "aioinfer.cli.worker" in each.cmdline()]
            worker.kill()
            check(llm)
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
