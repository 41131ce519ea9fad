"""Finds or downloads a model, validates it, and describes it in plain numbers."""
