"""A strict CPU stand-in for the Gaudi PyTorch bridge, for tests. See docs/internals/gaudi-stand-in.md."""
