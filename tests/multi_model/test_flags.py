import json
import subprocess
import sys

import pytest

from aioinfer.cli.flags import parse
from aioinfer.cli.options import Vocabulary
from aioinfer.cli.runtime_flags import RUNTIME_FLAGS, read_runtime_flags
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from tests.multi_model.conftest import write_config
from tests.servers import ROOT


def parsed(tmp_path, text, *words):
    (tmp_path / "c.yaml").write_text(text)
    return parse(["--config", str(tmp_path / "c.yaml"), *words], {})


def test_one_model_has_the_server_to_itself_unless_a_flag_says_otherwise():
    assert parse(["serve", "a/b", "-tp", "2"], {}).models == ()
    for flags in (["--on-demand"], ["--devices", "1"], ["--allow-runtime-models"]):
        assert [each.model for each in parse(["a/b", *flags], {}).models] == ["a/b"]


def test_models_on_the_command_line_share_its_flags():
    models = parse(["serve", "--dtype", "half", "a/b", "c/d", "./e", "--port", "1"], {}).models
    assert [(each.model, each.dtype) for each in models] == [
        (name, "half") for name in ("a/b", "c/d", "./e")
    ]


def test_an_entry_wins_over_the_command_line_which_wins_over_the_file(tmp_path):
    text = """
max-model-len: 1K
max-num-seqs: 4
models:
  - a/b
  - model: c/d
    served_model_name: [1.10, chat]
    tensor-parallel-size: 2
    devices: [3, 1]
    on-demand: yes
    max-num-seqs: 8
"""
    plain, own = parsed(tmp_path, text, "--max-num-seqs", "6").models
    assert (plain.model_names, plain.max_model_len, plain.max_num_seqs) == (("a/b",), 1024, 6)
    assert (own.model_names, own.devices, own.on_demand) == (("1.10", "chat"), (3, 1), True)
    assert (own.max_model_len, own.max_num_seqs, own.tensor_parallel_size) == (1024, 8, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: a/b", "takes a list"),
        ("models: []", "takes a list"),
        ("models:\n- dtype: half", "line 2: this entry of `models` has no `model`"),
        ("models:\n- model: a/b\n  port: 1", "--port is the whole server's"),
        ("models:\n- model: a/b\n  dtype: big", "line 3: --dtype must be one of"),
        ("models:\n- model: a/b\n  models: [c/d]", "There is no flag --models"),
        ("models: [a/b, a/b]", "Two models or adapters are named 'a/b'"),
        ("models: [a/b, {model: c/d, lora-modules: [a/b=x]}]", "named 'a/b'"),
        ("model: a/b\nmodels: [c/d]", "beside the list"),
        ("revision: v1\nmodels: [a/b, c/d]", "--revision belongs to one model"),
        ("models: [{model: a/b, tensor-parallel-size: 2, devices: 0}]", "needs 2 GPUs"),
        ("models: [{model: a/b, devices: [0, 0]}]", "a GPU twice"),
        ("models: [{model: a/b, devices: cuda:0}]", "numbers of GPUs"),
        ("sleep-idle-seconds: 5\nmodels: [a/b]", "for models that are --on-demand"),
        ("nnodes: 2\ntensor-parallel-size: 2\nmodels: [a/b]", "--nnodes serves one model"),
    ],
)
def test_a_bad_list_is_refused_with_the_reason(tmp_path, text, message):
    with pytest.raises(ConfigError) as refusal:
        parsed(tmp_path, text)
    assert message in str(refusal.value)


def test_a_stray_key_is_not_taken_for_a_model():
    with pytest.raises(ConfigError) as refusal:
        parse(["--api-key=one", "secret", "a/b"], {})
    assert "secret" not in str(refusal.value)


def test_an_administrators_json_is_read_as_flags_are():
    flags = {"max_model_len": "2K", "tp": 2, "devices": [1, 0], "no-enable-prefix-caching": True}
    config = read_runtime_flags(Config(), {"model": "a/b", **flags})
    assert (config.max_model_len, config.world_size, config.devices) == (2048, 2, (1, 0))
    assert not config.enable_prefix_caching
    assert all(Vocabulary({}).find(name) == name for name in RUNTIME_FLAGS)


def test_an_administrators_json_cannot_go_around_lora_root():
    defaults = Config(model="a/b", allow_runtime_lora=True, lora_root="/adapters")
    with pytest.raises(ConfigError, match="--lora-root confines"):
        read_runtime_flags(defaults, {"lora-modules": ["x=/elsewhere"]})


@pytest.mark.parametrize("cache", [8 << 20, 1 << 49])
def test_doctor_shows_the_plan_or_why_there_is_none(known, tmp_path, cache):
    models = {"a": known[0].folder, "b": (known[1].folder, {"on-demand": True})}
    file = write_config(tmp_path, models, **{"kv-cache-memory-bytes": cache})
    command = [sys.executable, "-m", "aioinfer", "doctor", "--config", file, "--json"]
    done = subprocess.run(
        [*command, "--port", "0", "--device", "cpu"], capture_output=True, cwd=ROOT, check=False
    )
    findings = json.loads(done.stdout)["findings"]
    if cache == 8 << 20:
        assert done.returncode == 0 and "All fit at once" in findings["plan"]["detail"]
        assert "b goes on CPU process 0, on demand" in findings["place 2"]["detail"]
    else:
        assert done.returncode == 1 and "'a' does not fit" in findings["plan"]["detail"]
