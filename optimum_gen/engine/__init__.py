"""Shapes, slots, sampling and stopping: everything between token ids and the patched model."""
