"""The only files of a PEFT folder that are read."""

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""In PEFT's order of preference."""
