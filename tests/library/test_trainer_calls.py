"""The calls that a trainer makes between rollouts, on both classes."""

import threading

import pytest

import aioinfer
from tests import reference
from tests.library.test_llm import PROMPT, greedy, ids
from tests.tiny import make_checkpoint


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("weights") for _ in range(2)]
    old, new = map(make_checkpoint, folders)
    new.lm_head.weight.data = new.lm_head.weight.data.roll(1, 0)
    new.model.layers[0].self_attn.v_proj.weight.data *= -1  # which outdates the cached prefixes
    new.save_pretrained(folders[1])
    old.folder, new.folder = folders
    assert reference.greedy(old, PROMPT, 4) != reference.greedy(new, PROMPT, 4)
    return old, new


def test_blocking(models):
    old, new = models
    caller = threading.current_thread()

    def gathered(model):
        for pair in model.state_dict().items():
            assert threading.current_thread() is caller
            yield pair

    with aioinfer.LLM(old.folder, dtype="float32") as llm:
        llm.generate(PROMPT, greedy())
        assert llm.generate(PROMPT, greedy())[0].num_cached_tokens
        assert llm.reset_prefix_cache()
        assert not llm.generate(PROMPT, greedy())[0].num_cached_tokens

        llm.sleep(level=2)
        with pytest.raises(aioinfer.UnavailableError, match="wake_up"):
            llm.generate(PROMPT)
        assert llm.wake_up(tags=["weights"]) is False
        assert llm.update_weights(gathered(new), "step 1") == "step 1"
        assert llm.is_sleeping()
        assert llm.wake_up(tags=["kv_cache"])
        [output] = llm.generate(PROMPT, greedy())
        assert ids([output]) == [reference.greedy(new, PROMPT, 4)]
        assert [span.version for span in output.outputs[0].weight_versions] == ["step 1"]

        with pytest.raises(aioinfer.RequestError, match="not updated"):
            llm.update_weights([("a", 1)])
        for weights, model in ((str(old.folder), old), (new.state_dict(), new)):
            assert llm.update_weights(weights) == llm.get_weight_version()
            assert ids(llm.generate(PROMPT, greedy())) == [reference.greedy(model, PROMPT, 4)]


async def test_async(models):
    old, new = models
    async with aioinfer.open(old.folder, dtype="float32") as llm:
        await llm.pause_generation()
        assert await llm.update_weights(new.folder) == await llm.get_weight_version()
        await llm.resume_generation()
        await llm.sleep()
        assert await llm.is_sleeping()
        await llm.wake_up()
        reply = await llm.generate(PROMPT, max_tokens=4, temperature=0, ignore_eos=True)
    assert reply.choices[0].token_ids == reference.greedy(new, PROMPT, 4)
