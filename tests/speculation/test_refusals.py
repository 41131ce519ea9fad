import pytest
from safetensors.torch import load_file, save_file

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.find import find_checkpoint, find_weights
from tests.checkpoint.folders import edit_json
from tests.models.hybrid.making import make_hybrid
from tests.speculation.driving import Driver
from tests.speculation.making import make_eagle_target, write_eagle
from tests.tiny import make_checkpoint


def refusal(folder, how, **flags):
    with pytest.raises(ConfigError) as caught:
        config = Config(model=str(folder), speculative_config=how, **flags)
        find_weights(config, find_checkpoint(config, Progress()), Progress())
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"method": "eagle", "model": "a/b"}, "one of ngram, draft_model, mtp, eagle3"),
        ({"num_speculative_tokens": 3}, "one of ngram"),
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"method": "dflash"}, "dflash needs a model"),
        ({"method": "dspark"}, "within the served checkpoint is not run"),
        ({"model": "a/b", "rejection_sample_method": "synthetic"}, "accepts drafts at random"),
        ({"method": "deepseek_mtp", "enforce_eager": True}, "MTP is not served for llama"),
        ({"model": "/nowhere"}, "The drafter cannot be found. There is no folder"),
        ({"modle": "a/b"}, "unknown field `modle`"),
    ],
)
def test_flags(tiny, how, message):
    assert message in refusal(tiny.folder, how)


def test_hybrids(tiny, tmp_path):
    make_hybrid(tmp_path, "qwen3.5")
    assert "so it has no MTP module" in refusal(tmp_path, {"method": "mtp"})
    assert "cannot have recurrent layers" in refusal(tiny.folder, {"model": str(tmp_path)})


def test_draft_models(tiny, tmp_path):
    make_checkpoint(tmp_path, vocab_size=2000)
    how = {"model": str(tmp_path)}
    assert "do not share a tokenizer" in refusal(tiny.folder, how)
    for method in ("eagle3", "dflash", "dspark"):
        assert f"no drafter for the method {method}" in refusal(
            tiny.folder, how | {"method": method}
        )
    assert "must generate text" in refusal(tmp_path, how, convert="embed")


def test_eagles(tiny, tmp_path):
    make_eagle_target(target := tmp_path / "target")
    write_eagle(tmp_path, "llama")
    how = {"model": str(tmp_path)}
    assert "states of 32 values, and the model's have 64" in refusal(tiny.folder, how)
    assert "without -pp" in refusal(target, how, pipeline_parallel_size=2)
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"d2t": tensors["d2t"] + 200}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="outside a vocabulary of 259"):
        Driver(target, how)
    edit_json(tmp_path / "config.json", eagle_aux_hidden_state_layer_ids=[1, 2, 9])
    assert "layers [1, 2, 9]" in refusal(target, how)
    edit_json(tmp_path / "config.json", speculators_model_type="peagle")
    assert "peagle" in refusal(target, how)


def test_random_weights_need_only_the_configs(tmp_path):
    make_eagle_target(target := tmp_path / "target")
    write_eagle(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    driver = Driver(target, {"model": str(tmp_path)}, load_format="dummy")
    assert len(driver.generate([[1, 2]], 9)[0]) == 11 and driver.stats.drafted_tokens
