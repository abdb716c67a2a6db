"""Plumbing for the files that the product reads and writes."""
