"""Everything worth learning from a few minutes on a GPU. `parts.py` lists what is measured."""
