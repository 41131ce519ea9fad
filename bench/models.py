"""Llamas that need no download: a config and a tokenizer, served with `--load-format dummy`.

`folder_of` finds a real model.
"""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint, find_weights
from bench.report import write_json


def folder_of(model: str) -> Path:
    """A Hub model is fetched now, so that no server is timed while it asks the Hub."""
    if Path(model).is_dir():
        return Path(model)
    config = Config(model=model)
    checkpoint = find_checkpoint(config, Progress())
    find_weights(config, checkpoint, Progress())
    return checkpoint.folder


class Llama(Struct, frozen=True, kw_only=True):
    """Named as in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    dtype: str

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def save(self, folder: Path, **more: Any) -> None:
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **asdict(self)}
        save_checkpoint(folder, config | more)


class Qwen3Moe(Llama, frozen=True, kw_only=True):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    head_size: int

    @property
    def head_dim(self) -> int:
        return self.head_size

    def save(self, folder: Path, **more: Any) -> None:
        family = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        super().save(folder, **family, head_dim=self.head_dim, norm_topk_prob=True, **more)


def save_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """All but the weights."""
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    _tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tokenizer(size: int) -> Tokenizer:
    """The 256 bytes and then made-up words, so that the server pays for real detokenizing."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġ{number:x}x" for number in range(size - len(tokens))]  # Ġ is a space
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


LLAMA_8B = Llama(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
    dtype="bfloat16",
)

# Stands in for it on a CPU, and can still be split across ranks and stages.
TOY = Llama(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    dtype="float32",
)

QWEN3_30B_A3B = Qwen3Moe(
    vocab_size=151_936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    max_position_embeddings=40_960,
    dtype="bfloat16",
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    head_size=128,
)
SPARSE_TOY = Qwen3Moe(
    **asdict(TOY), num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, head_size=16
)

# So small that serving it costs almost nothing but HTTP, scheduling and text.
ONE_LAYER = Llama(
    vocab_size=259,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=512,
    dtype="float32",
)
