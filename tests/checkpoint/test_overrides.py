"""Flags that change what config.json and generation_config.json say."""

import json

import pytest

from aioinfer.errors import ConfigError
from tests.checkpoint.folders import load
from tests.checkpoint.test_config import LLAMA, LLAMA3, YARN, checkpoint_of

GENERATION = {"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 6]}


def overridden(folder, settings=(), generation=GENERATION, **flags):
    (folder / "config.json").write_text(json.dumps(LLAMA | dict(settings)))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return load(folder, load_format="dummy", **flags)[0]


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    ],
)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_scaling": {"factor": 2.0}}, {"rope_scaling": LLAMA3 | {"factor": 2.0}}),
        ({"rope_theta": 100}, {"rope_theta": 100}),
        ({"num_hidden_layers": 1}, {"num_hidden_layers": 1}),
    ],
)
def test_an_override_is_as_if_the_file_said_so(tmp_path, stored, overrides, meant):
    expected = checkpoint_of(tmp_path, **{"rope_theta": 5e5, "rope_scaling": LLAMA3} | meant).spec
    assert overridden(tmp_path, stored, hf_overrides=overrides).spec == expected
    assert overridden(tmp_path, stored).spec != expected


def test_a_factor_that_would_do_nothing(tmp_path):
    with pytest.raises(ConfigError, match="without a rope_type"):
        overridden(tmp_path, hf_overrides={"rope_scaling": {"factor": 4}})


@pytest.mark.parametrize(
    "overrides",
    [{"hidden_size": "x"}, {"rope_scaling": "yarn"}, {"rope_scaling": {"rope_type": None}}],
)
def test_a_bad_override_is_blamed(tmp_path, overrides):
    with pytest.raises(ConfigError, match="with --hf-overrides cannot be served"):
        overridden(tmp_path, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("source", "overrides", "defaults"),
    [
        ("auto", {"top_k": None, "top_p": 0.5}, {"temperature": 0.6, "top_p": 0.5}),
        ("vllm", None, {}),
        ("vllm", {"temperature": 0}, {"temperature": 0}),
        ("other", {"top_k": 3}, {"min_p": 0.1, "top_k": 3}),
    ],
)
def test_defaults_change_and_the_ending_stays(tmp_path, monkeypatch, source, overrides, defaults):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/generation_config.json").write_text('{"min_p": 0.1, "eos_token_id": 9}')
    found = overridden(tmp_path, generation_config=source, override_generation_config=overrides)
    assert (found.sampling_defaults, found.eos_token_ids) == (defaults, {5, 6})


def test_mistakes_in_sampling_defaults(tmp_path, caplog):
    with pytest.raises(ConfigError, match=r"--override-generation-config has a bad value.*top_p"):
        overridden(tmp_path, override_generation_config={"top_p": 2})
    with pytest.raises(ConfigError, match="must be auto, vllm or a folder"):
        overridden(tmp_path, generation_config=str(tmp_path / "absent"))
    mended = overridden(
        tmp_path, generation={"top_p": 7}, override_generation_config={"top_p": 1, "max_tokens": 1}
    )
    assert mended.sampling_defaults == {"top_p": 1}
    assert "no effect: max_tokens" in caplog.text
