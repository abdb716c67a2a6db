"""The sections of benchmark.py. Each has a `measure(model)` that returns its figures by name."""
