"""Flags whose values have a structure. Flag parsing imports these, so they avoid slow imports."""
