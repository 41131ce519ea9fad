"""The classifier of a language model that reranks: the rows of its head for "yes" and "no"."""

from safetensors import safe_open
from tokenizers import Tokenizer

from aioinfer.checkpoint.pooling import Dense
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint

_HEAD = "lm_head.weight"


def read_answers(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tensors: TensorIndex | None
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
    with safe_open(tensors[name].file, framework="pt") as file:
        head = file.get_tensor(tensors[name].key)
    if head.itemsize < 2:
        return None
    *no, yes = head[ids].float().numpy()
    return Dense((yes - sum(no))[None])
