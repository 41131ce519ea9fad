"""The tiny models of `bench.chaos`: one for each kind of cache, two adapters and a drafter."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from tokenizers import Tokenizer

from bench.models import TOY

BASE = "base"
ADAPTERS = ("first", "second")
DRAFTER = "drafter"
POISON = "~"
"""The embedding of this token is NaN."""
IMAGE_MARKS = ("<start>", "<image>", "<end>")

_RECURRENT: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
# Each kind's settings, as changes to `TOY`.
KINDS: dict[str, dict[str, Any]] = {
    "full": {"model_type": "llama"},
    "windowed": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "tie_word_embeddings": False,  # a tied model would only repeat a token
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "recurrent": _RECURRENT,
    "latent": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "vision": _RECURRENT
    | {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        }
    },
}
_VISION_ENCODER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "out_hidden_size": TOY.hidden_size,
}
_ADAPTED: dict[str, list[str] | str] = {
    "latent": ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"],  # PEFT takes its MLPs for experts
    "vision": r".*language_model.*\.(\w+_proj|in_proj_\w+)",
}
_DRAFTER_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TRAINING_STEPS = 60


def save_models(folder: Path, kind: str) -> dict[str, Any]:
    """Save the model in `folder`, and each adapter in a folder of its name there."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    def scramble(model: Any, part: str) -> Any:
        """The weights are so large that a wrong block or adapter changes the tokens."""
        for name, weight in model.named_parameters():
            if part in name and "norm" not in name:
                weight.data = 0.2 * torch.randn(weight.shape, generator=generator)
        return model.eval()

    disable_progress_bar()
    generator = torch.Generator().manual_seed(0)
    folder.mkdir(exist_ok=True)
    TOY.save(folder)
    marks = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": TOY.vocab_size - 1}
    settings: dict[str, Any] = asdict(TOY) | marks | KINDS[kind]
    config = AutoConfig.for_model(**settings)
    if kind == "vision":
        base = scramble(_vision_model(folder, config), "")
    else:
        base = scramble(AutoModelForCausalLM.from_config(config), "")
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    base.get_input_embeddings().weight.data[vocabulary[POISON]] = torch.nan
    unspoken = [vocabulary[each] for each in (POISON, *IMAGE_MARKS) if each in vocabulary]
    base.lm_head.weight.data[unspoken] = 0  # far below the logits of the tokens that are drawn
    base.save_pretrained(folder)
    models = {BASE: base}
    for name in ADAPTERS:
        lora = LoraConfig(r=4, target_modules=_ADAPTED.get(kind, "all-linear"))
        models[name] = scramble(get_peft_model(copy.deepcopy(base), lora), "lora_")
        models[name].save_pretrained(folder / name)
    return models


def image_processor() -> Any:
    from transformers import Qwen2VLImageProcessorPil

    size = {"shortest_edge": 256, "longest_edge": 4096}
    return Qwen2VLImageProcessorPil(patch_size=_VISION_ENCODER["patch_size"], size=size)


def train_drafter(folder: Path, exchanges: Sequence[tuple[list[int], list[int]]]) -> None:
    """Save a draft model that has half learnt these prompts' replies.

    The scheduler soon stops asking a drafter that is random, or one as large as its target.
    """
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **asdict(TOY) | _DRAFTER_SIZES)
    drafter = AutoModelForCausalLM.from_config(config)
    inputs = pad_sequence([torch.tensor(x + y[:-1]) for x, y in exchanges], batch_first=True)
    is_reply = [torch.arange(len(x + y) - 1) >= len(x) - 1 for x, y in exchanges]
    predicting = pad_sequence(is_reply, batch_first=True)
    replies = torch.tensor([token for _, reply in exchanges for token in reply])
    optimizer = torch.optim.Adam(drafter.parameters(), lr=0.02)
    for _ in range(_TRAINING_STEPS):
        logits = drafter.lm_head(drafter.model(inputs).last_hidden_state[predicting])
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, replies))
        optimizer.step()
    drafter.save_pretrained(folder / DRAFTER)


def _vision_model(folder: Path, text_config: Any) -> Any:
    """Also save its image processor, and make three of the tokenizer's words the image's marks."""
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    start, image, end = ids = range(TOY.vocab_size - 4, TOY.vocab_size - 1)
    file = folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))
    text = tokenizer.to_str()
    for id, mark in zip(ids, IMAGE_MARKS, strict=True):
        text = text.replace(f'"{tokenizer.id_to_token(id)}"', f'"{mark}"')
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens(list(IMAGE_MARKS))
    tokenizer.save(str(file))
    image_processor().save_pretrained(folder)
    config = Qwen3_5Config(
        text_config=text_config,
        vision_config=_VISION_ENCODER,
        image_token_id=image,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    return Qwen3_5ForConditionalGeneration(config)
