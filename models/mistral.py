"""Mistral: Llama with a sliding window on every layer."""

from dataclasses import replace

from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture

from . import llama


def architecture(config: Config) -> Architecture:
    return llama.architecture(config, windows=[config.sliding_window] * config.num_hidden_layers)


FAMILY = replace(llama.FAMILY, architecture=architecture, variants={"windowed": {"sliding_window": 6}})
