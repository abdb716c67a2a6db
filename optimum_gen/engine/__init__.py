"""The scheduler, the model runner and the sampler: everything between token ids and the patched model."""
