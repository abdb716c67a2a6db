"""`resolve`: settles a run's options against its model and its hardware. A run and a plan both call it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from optimum_gen.config import Fp8Mode, PoolSize, RunConfig
from optimum_gen.devices.base import Device
from optimum_gen.engine.shapes import refuse_rewinding
from optimum_gen.errors import InputError
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.keywords.declaring import declared
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.assistant import Assistant
from optimum_gen.loading.vision import Vision
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Family
from optimum_gen.options import Options
from optimum_gen.planning.drafts import with_drafts
from optimum_gen.planning.footprint import Layout
from optimum_gen.planning.pool import Pool
from optimum_gen.planning.vision import with_vision

SET_BY_JOBS_AND_SERVERS = ("pages_by_default", "batch_size", "fits_batch_size", "reuse_cache")  # without being asked
# A card has decode graphs for 1, 4, 16 and 64 rows and for the whole batch, so more rows cost a longer warm-up.
FITTED_BATCH_SIZES = (128, 64, 32, 16)
USUAL_SEQUENCE = 2048  # tokens. A batch fits if the pool holds as many sequences of this length
LEAST_LENGTH_KEPT = 0.9  # where the pool bounds a sequence, a larger batch's graphs may take a tenth of that


class ModelFacts(NamedTuple):
    """What is known of a model before any weight is read."""

    config: Config
    family: Family | None
    architecture: Architecture
    adapters: Collection[Adapter]
    assistant: Assistant | None
    quant_config: QuantConfig | None
    vision: Vision | None = None


class Hardware(NamedTuple):
    """What a run runs on: an open device or, for a plan, the class that stands for a Gaudi card."""

    device: Device | type[Device]
    ranks: int
    memory: Callable[[], int]  # the bytes of one rank. It is asked for only where there is a pool
    streams_weights: bool = False  # since they do not fit


def resolve(options: Options, model: ModelFacts, hardware: Hardware) -> RunConfig:
    """Settle the page size, the pool and the longest sequence. `defaults.py` has settled what the device needed."""
    fp8_mode = _fp8_mode(model.quant_config)
    pool = None
    unused_options: tuple[str, ...] = ()
    if model.family is None:
        unused_options = _given_options(options)
        options = dataclasses.replace(options, pages_by_default=False, page_size=None)
    else:
        if hardware.streams_weights:
            options = dataclasses.replace(options, pages_by_default=False)
        refuse_rewinding(options, model.architecture)
        options = with_page_size(options, hardware.device.default_page_size, measures=fp8_mode == "measure")
        if options.page_size is not None:
            pool = _size_pool(options, model, hardware)
            if options.fits_batch_size and not _is_cpu(hardware.device):
                options, pool = _with_largest_batch(options, pool, model, hardware)

    max_length, cause = _longest_sequence(options, model.architecture, pool)
    if options.max_length is None and (options.max_length_cap or options.slot_length_cap):
        options = dataclasses.replace(options, max_length=max_length)
    return RunConfig(
        options=options,
        max_length=max_length,
        max_length_cause=cause,
        pool=pool,
        fp8_mode=fp8_mode,
        streams_weights=hardware.streams_weights,
        unused_options=unused_options,
    )


def with_page_size(options: Options, default: int, measures: bool) -> Options:
    """The options with `page_size` settled. None means slots, which measuring needs so that no padding sets a scale."""
    asked = [name for name in ("page_size", "cache_tokens", "prefix_caching") if getattr(options, name)]
    if asked and options.bucket_internal:
        raise InputError(f"{asked[0]} asks for a pool of pages, and bucket_internal for a slot a text. Drop one.")
    is_paged = (asked or options.pages_by_default) and not (measures or options.bucket_internal)
    return dataclasses.replace(options, page_size=(options.page_size or default) if is_paged else None)


def _fp8_mode(quant_config: QuantConfig | None) -> Fp8Mode | None:
    if quant_config is None:
        return None
    return "measure" if quant_config.measures else "quantize"


def _given_options(options: Options) -> tuple[str, ...]:
    """The names of the options that the user turned on, or gave another value than the default."""
    names = []
    for name, declaration in declared(Options).items():
        value = getattr(options, name)
        is_off = value is False or (name == "prompt_lookup_num_tokens" and value == 0)
        if is_off or value == declaration.default:
            continue
        if not (options.pages_by_default and name in SET_BY_JOBS_AND_SERVERS):
            names.append(name)
    return tuple(names)


def _size_pool(options: Options, model: ModelFacts, hardware: Hardware) -> PoolSize:
    assert model.family is not None
    device = hardware.device
    quant_config, cache_dtype = model.quant_config, None
    if isinstance(device, Device):
        cache_dtype = device.cache_dtype
        if device.name != "hpu":  # FP8 is only emulated there, and saves no memory
            quant_config = None
    layout = Layout(model.config, model.family, model.architecture, options, quant_config, cache_dtype, model.adapters)
    footprints = [layout.footprint(rank, hardware.ranks) for rank in range(hardware.ranks)]
    footprints = with_vision(footprints, model.vision, options)
    footprints = with_drafts(footprints, model.assistant, options, device)
    return Pool(options, model.architecture, device, footprints, hardware.memory()).size()


def _is_cpu(device: Device | type[Device]) -> bool:
    return isinstance(device, Device) and device.name == "cpu"


def _with_largest_batch(
    options: Options, pool: PoolSize, model: ModelFacts, hardware: Hardware
) -> tuple[Options, PoolSize]:
    """The largest batch whose pool, beside that batch's own graphs, has room for a usual sequence in every row."""
    length, cause = _longest_sequence(options, model.architecture, pool)
    least_length = LEAST_LENGTH_KEPT * length if cause else length
    for batch_size in FITTED_BATCH_SIZES:
        needed = batch_size * min(length, USUAL_SEQUENCE)
        if pool.refusal or batch_size <= options.batch_size or pool.tokens < needed:
            continue
        larger = dataclasses.replace(options, batch_size=batch_size)
        its_pool = _size_pool(larger, model, hardware)
        its_length, _ = _longest_sequence(larger, model.architecture, its_pool)
        if not its_pool.refusal and its_pool.tokens >= needed and its_length >= least_length:
            return larger, its_pool
    return options, pool


def _longest_sequence(options: Options, architecture: Architecture, pool: PoolSize | None) -> tuple[int, str]:
    """Its length, and the cause of that limit where it is the pool."""
    context = architecture.context_length
    slot_cap = options.slot_length_cap if pool is None else None  # a pool is sized to memory, and slots are not
    length = options.max_length or min(options.max_length_cap or context, slot_cap or context, context)
    if pool is None or pool.refusal or pool.tokens > length:
        return length, ""
    if pool.tokens == (options.max_length or context):
        return length, ""
    cause = "cache_tokens" if options.cache_tokens else "what memory leaves"
    return pool.tokens, f"the cache's pool holds {pool.tokens} tokens ({cause})"
