"""transformers' module tree, patched to run a step."""
