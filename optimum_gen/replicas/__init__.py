"""Copies of a model on many cards and hosts, behind one `Session`. Only `node`, `cluster` and `links` import Ray."""
