"""Prompt files and datasets."""
