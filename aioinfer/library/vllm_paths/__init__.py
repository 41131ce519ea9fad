"""The module paths from which vLLM's scripts import names, such as `vllm.lora.request`.

This folder is on `aioinfer.__path__`, so its `outputs.py` is imported as `aioinfer.outputs`.
"""
