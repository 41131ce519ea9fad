"""The classifier of a language model that reranks: the rows of its head for "yes" and "no"."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from safetensors import safe_open
from tokenizers import Tokenizer

from aioinfer.checkpoint.pooling import Dense
from aioinfer.checkpoint.tensors import StoredTensor
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

_HEAD = "lm_head.weight"


def read_answers(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    tensors: "Mapping[str, StoredTensor | Tensor] | None",
) -> Dense | None:
    """Return None if the model does not rerank, or if its head is random or quantized."""
    from aioinfer.models.registry import FAMILIES

    pooler = checkpoint.pooler
    spec = checkpoint.spec
    ids = [x if isinstance(x, int) else tokenizer.token_to_id(x) for x in pooler.answers]
    if None in ids and not pooler.qwen3_prompt:
        raise ConfigError(f"classifier_from_token has {pooler.answers}, which are not all tokens.")
    if any(isinstance(answer, int) and answer >= spec.vocab_size for answer in pooler.answers):
        raise ConfigError(
            f"The LogitScore module has the token ids {pooler.answers}, and the model has only "
            f"{spec.vocab_size:,} tokens."
        )
    if not ids or None in ids or not tensors:
        return None
    name = FAMILIES[spec.model_type].EMBEDDING if spec.tied_head and _HEAD not in tensors else _HEAD
    if name not in tensors:
        return None
    if isinstance(stored := tensors[name], StoredTensor):
        with safe_open(stored.file, framework="pt") as file:
            head = file.get_tensor(stored.key)
    else:
        head = stored.detach()
    if head.itemsize < 2 or head.shape[:1] != (spec.vocab_size,):
        return None
    *no, yes = head[ids].float().cpu().numpy()
    return Dense((yes - sum(no))[None])
