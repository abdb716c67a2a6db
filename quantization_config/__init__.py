"""The built-in QUANT_CONFIG files, installed as package data."""
