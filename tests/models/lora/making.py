"""Adapters made and saved by PEFT, with weights large enough to matter."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def make_adapter(base, folder, seed=0, as_bin=False, **settings):
    """Save it in `folder`, and return PEFT's model with it."""
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    model.save_pretrained(folder, safe_serialization=not as_bin)
    return model.eval()
