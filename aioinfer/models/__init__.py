"""The families, each in one file that holds its config and its layer."""
