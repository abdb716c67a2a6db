"""Gives a running model new weights, in place."""
