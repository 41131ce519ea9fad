"""Sharded layers, the models made of them, and their weights."""
