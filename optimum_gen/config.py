"""`RunConfig`: the settings of a run, once the model and the hardware have had their say. Plain data, without torch."""

from dataclasses import dataclass
from typing import Literal

from optimum_gen.options import Options

Fp8Mode = Literal["measure", "quantize"]


@dataclass(frozen=True, kw_only=True)
class PoolSize:
    """The size of the KV cache's pool of pages."""

    tokens: int  # that it may hold
    most_tokens: int  # that fit beside the weights, the graphs and the activations
    memory: int  # of one rank, in bytes
    activations: int  # bytes that are left free for them
    refusal: str | None  # why this pool cannot serve. A run stops with it, and a plan prints it


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What `startup.resolve` settles, once. Everything after it only reads this."""

    options: Options  # with the dtype, the fast path and the page size filled in
    max_length: int  # of the longest sequence
    max_length_cause: str = ""  # as a refusal gives it. Empty where that is the option, or the model's context
    pool: PoolSize | None = None  # None where each sequence has a slot
    fp8_mode: Fp8Mode | None = None
    streams_weights: bool = False  # each layer's weights are sent to the device as it runs, and there are no graphs
    unused_options: tuple[str, ...] = ()  # given, but perhaps without effect, since the model has no family
