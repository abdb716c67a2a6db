"""Models without a family."""
