"""One file per family, named after its `model_type` and holding a `FAMILY`."""
