"""Tiny random checkpoints, made and saved by transformers, with weights large enough to matter."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS, PAD = 256, 257, 258
VOCAB_SIZE = 259

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_checkpoint(folder, family="llama", kind=AutoModelForCausalLM, **overrides):
    """Save a model and a byte tokenizer in `folder`, and return the model."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    config = AutoConfig.for_model(family, **settings | overrides)
    model = kind.from_config(config, attn_implementation="eager")  # the only one with soft caps
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.3 * noise if "norm" in name.lower() else 0.2 * noise)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer.add_(0.1 * torch.randn(buffer.shape, generator=generator))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


def byte_tokenizer():
    """Token n is byte n, and BOS starts every text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable}
    vocab |= {chr(256 + index): byte for index, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    )


def make_scripted(folder, pieces, special=(), template=CHAT_TEMPLATE):
    """A checkpoint that answers with these distinct pieces, one token each, and then with EOS.

    Its layers do nothing. After a piece comes the next, and after any other token the first.
    """
    tokenizer = byte_tokenizer()
    for piece in pieces:
        tokenizer.add_tokens(piece, special_tokens=piece in special)
    ids = tokenizer.convert_tokens_to_ids(pieces)
    model = make_checkpoint(
        folder, vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=2048
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        table = model.get_input_embeddings().weight
        table[:, 0] = 1
        table[ids] = torch.eye(table.shape[1])[1 : len(ids) + 1]
        model.lm_head.weight[[*ids, EOS]] = 3 * torch.eye(table.shape[1])[: len(ids) + 1]
    model.save_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
