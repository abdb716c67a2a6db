"""Plans a run on Gaudi cards that are not at hand, with its options settled as the run would settle them."""

import dataclasses
from collections.abc import Collection

from optimum_gen.devices.base import Device
from optimum_gen.fp8.config import QuantConfig, named_config, read_config
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.assistant import Assistant
from optimum_gen.loading.vision import Vision
from optimum_gen.model.config_fields import Config, named_dtype
from optimum_gen.model.family import Architecture, Family
from optimum_gen.options import Options
from optimum_gen.params import SamplingParams
from optimum_gen.planning.cards import Card
from optimum_gen.planning.plan import Plan, check_length
from optimum_gen.startup import defaults
from optimum_gen.startup.resolve import Hardware, ModelFacts, resolve


def plan_run(
    config: Config,
    family: Family,
    architecture: Architecture,
    options: Options,
    params: SamplingParams,
    *,
    card: Card,
    ranks: int,
    prompt_tokens: int,
    server: bool = False,
    scoring: bool = False,
    adapters: Collection[Adapter] = (),
    assistant: Assistant | None = None,
    vision: Vision | None = None,
) -> Plan:
    """The `Plan` of these options, as the user gave them."""
    assert params.max_new_tokens is not None
    context = architecture.context_length
    check_length(prompt_tokens + params.max_new_tokens, options.max_length, context)
    named = named_config(options)
    quant_config = read_config(named) if named else None
    if quant_config is not None and quant_config.measures:
        assistant = None
    options = _as_on_gaudi(options, config, quant_config)
    model = ModelFacts(config, family, architecture, adapters, assistant, quant_config, vision)
    hardware = Hardware(Device, ranks, lambda: card.memory)
    run_config = resolve(options, model, hardware)
    if server and options.max_length is None:
        usual = min(options.slot_length_cap or context, context)
        is_short = run_config.max_length < usual or (run_config.pool is not None and run_config.pool.refusal)
        if is_short or run_config.options.max_length is None:  # show what a usual length would need
            run_config = resolve(dataclasses.replace(options, max_length=usual), model, hardware)
        check_length(prompt_tokens + params.max_new_tokens, run_config.max_length, context)
    return Plan(
        config,
        family,
        architecture,
        run_config,
        params,
        fp8=quant_config,
        card=card,
        ranks=ranks,
        prompt_tokens=prompt_tokens,
        server=server,
        scoring=scoring,
        adapters=adapters,
        assistant=assistant,
        vision=vision,
    )


def _as_on_gaudi(options: Options, config: Config, quant_config: QuantConfig | None) -> Options:
    options = dataclasses.replace(options, device="hpu")
    if options.follows_checkpoint_dtype:
        # A run would look at the weights if the config is silent. A plan assumes the larger kind.
        options = defaults.with_checkpoint_dtype(options, named_dtype(config) or "float32", quant_config)
    if quant_config is not None:
        options = defaults.fit_options(options, quant_config)
    return options
