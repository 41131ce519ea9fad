"""A JSON flag is one struct, whether it comes from a command line, from Python or from rank 0."""

import shlex
from pathlib import Path

import msgspec
import pytest

from aioinfer.cli.flags import parse
from aioinfer.config.adapters import LoraModule
from aioinfer.config.pooler import PoolerConfig
from aioinfer.config.server import Config
from aioinfer.config.speculation import SpeculativeConfig
from aioinfer.errors import ConfigError
from aioinfer.library.keywords import to_config

LINE = """a/b --lora-modules sql=/x --limit-mm-per-prompt image=4,video=0
    --pooler-config '{"pooling_type": "mean", "normalize": false}'
    --spec-method deepseek_mtp --spec-model a/b --spec-tokens 2 -sc.enforce_eager true
    --structured-outputs-config.reasoning_parser qwen3"""
KEYWORDS = {
    "model": "a/b",
    "lora_modules": {"sql": Path("/x")},
    "limit_mm_per_prompt": {"image": {"count": 4}, "video": 0},
    "pooler_config": {"seq_pooling_type": "MEAN", "normalize": False, "dimensions": None},
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "structured_outputs_config": {"backend": "auto", "reasoning_parser": "qwen3"},
}


def test_every_way_in_gives_the_same_structs():
    config = parse(shlex.split(LINE), {}).config
    assert config.lora_modules == (LoraModule("sql", "/x"),)
    assert config.pooler_config == PoolerConfig("mean", normalize=False)
    assert config.speculative_config == SpeculativeConfig("mtp", num_speculative_tokens=2)
    assert (config.max_items("image"), config.chosen_reasoning_parser) == (4, "qwen3")
    assert to_config(KEYWORDS) == config
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=Config) == config


@pytest.mark.parametrize("modules", ["sql=/x", ["sql=/x"], ['{"name": "sql", "path": "/x"}']])
def test_adapters_as_python_lists_them(modules):
    assert to_config({"lora_modules": modules}).adapter_sources == {"sql": "/x"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pooler_config": "MEAN"}, "--pooler-config is not valid JSON"),
        ({"lora_modules": 3}, "`lora_modules` is invalid"),
        ({"lora_modules": [3]}, "cannot use 3"),
    ],
)
def test_a_bad_keyword(keywords, message):
    with pytest.raises(ConfigError, match=message):
        to_config(keywords)


def test_all_bad_json_flags_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"--lora-modules.*--pooler-config.*--speculative-config"):
        parse(shlex.split("a/b --lora-modules x --pooler-config.x 1 --spec-method x"), {})
