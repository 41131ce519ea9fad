"""Chat templates for checkpoints whose publisher ships an encoder in Python instead.

A checkpoint's code is never run. Each template here renders what that encoder does, and then goes
through the same probing as a checkpoint's own. The instructions in them are the publishers' words,
on which the models were trained.
"""

import json
from importlib.resources import files

from aioinfer.text.formats import MAGISTRAL
from aioinfer.text.tekken import Tekken

DEEPSEEK_ENCODERS = ("deepseek_v32", "deepseek_v4")
"""Each is both a `model_type` and a `--tokenizer-mode`."""


def deepseek_template(name: str) -> str:
    return _read("deepseek_shared") + _read(name)


def mistral_template(tekken: Tekken) -> str:
    """Return the template for the version of Mistral's encoder that tekken.json names."""
    thinks = MAGISTRAL.opener in tekken.special_texts
    effort = tekken.model_settings_builder and tekken.model_settings_builder.reasoning_effort
    settings = {
        "version": tekken.version,
        "thought_marks": [MAGISTRAL.opener, MAGISTRAL.closer] if thinks else [],
        "levels": effort.values if effort else [],
        "default_level": (effort and effort.default) or "",
    }
    lines = (f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in settings.items())
    return "".join(lines) + _read("mistral")


def _read(name: str) -> str:
    return files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")
