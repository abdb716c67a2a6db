"""From options and a model's name to a running engine: `open_run` or `open_replicated`, and then `build`."""
