"""What a file in models/ declares. docs/internals/extending.md walks through one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from torch import Tensor

from optimum_gen.cache.specs import KeyValue, Recurrent, Stateless, StateSpec
from optimum_gen.errors import InputError
from optimum_gen.layers.alibi import Alibi
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.rotary import Rope
from optimum_gen.layers.step import Step
from optimum_gen.model.config_fields import Config, head_dim
from optimum_gen.parallel.plan import Shard, Split

Module = Any  # one of transformers' modules, whose children differ by family


@dataclass(frozen=True)
class AttentionKind:
    """What one layer's attention does. Layers of a kind share a mask and rotary tables."""

    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None  # of the scores; 1 / sqrt(head_dim) by default
    softcap: float | None = None
    alibi: Alibi | None = None
    state: StateSpec = field(default_factory=KeyValue)  # what the layer keeps between steps
    chunked: bool = False  # `window` does not slide, but cuts the sequence into runs
    has_large_scores: bool = False  # so large that bfloat16 would round their differences away


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The whole model's dimensions, before it is split across ranks."""

    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    layers: list[AttentionKind]
    mixture: Mixture | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    reread_length: int | None = None  # transformers prefills a sequence again when it grows past this length
    sums_per_layer: int = 2  # how many hidden states a layer adds up over the ranks

    @property
    def trained_length(self) -> int | None:
        """Beyond this, a token's keys change with the length of the sequence that it is computed in."""
        return min(filter(None, (kind.rope.trained_length for kind in self.layers if kind.rope)), default=None)

    @property
    def depends_on_length(self) -> bool:
        return self.trained_length is not None

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer has a state that can neither be rewound nor cut into pages."""
        return any(isinstance(kind.state, Recurrent) for kind in self.layers)

    @property
    def cache_owners(self) -> list[int]:
        """For each layer, the one whose buffers it uses: mostly itself."""
        sources = (kind.state.source if isinstance(kind.state, KeyValue) else None for kind in self.layers)
        return [index if source is None else source for index, source in enumerate(sources)]

    @property
    def windowed_layers(self) -> list[int]:
        """The layers with a window, if they can have a pool of their own beside global ones."""
        has_window = [kind.window is not None for kind in self.layers]
        if all(has_window) or self.is_recurrent or has_window != [has_window[owner] for owner in self.cache_owners]:
            return []
        return [index for index, kind in enumerate(self.layers) if kind.window is not None]

    def shard(self, rank: int, ranks: int) -> Shard:
        return Shard(self.heads, self.kv_heads, self.head_dim, rank, ranks)


@dataclass(frozen=True, kw_only=True)
class Family:
    """Paths in `forwards`, `splits`, `attention` and `moe` start at a decoder layer; the others at the model."""

    architecture: Callable[[Config], Architecture]
    embed: Callable[[Module, Step], Tensor]
    layers: str
    attention: str
    final_norm: str | Callable[[Module, Tensor], Tensor]  # a path, or all that lies between the layers and the head
    forwards: Mapping[str, Callable[..., Tensor]]
    splits: Mapping[str, Split]
    offsets_rms_norm: bool = False  # its RMS norms scale by 1 + weight
    moe: str = "mlp"  # where the shared block goes, in the layers of `Architecture.mixture`
    stored_names: Callable[[str], list[str]] = field(default=lambda name: [name])  # where checkpoints keep a weight
    # Config fields of the tiny models that the tests and `optimum-gen check` run: one variant per code path.
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"default": {}})
    buffers: tuple[str, ...] = ()  # the names of those that checkpoints hold, and which load as weights do
    recurrent: str = "mixer"  # what layers with a `Recurrent` state have instead of `attention`
    per_layer_fields: tuple[str, ...] = ()  # those that `architecture` reads from the config's `per_layer_config`
    spare_tensors: str | None = None  # a pattern for those that checkpoints hold, and transformers skips as well
    # The parts that other runners read only unquantized: "experts" in transformers, "head" in vLLM.
    plain_elsewhere: tuple[str, ...] = ()
    # Corrects a known fault in transformers' own model, before that serves as the reference.
    mend_reference: Callable[[Module], None] = field(default=lambda model: None)
    refit: Callable[[Module], None] = field(default=lambda model: None)  # changes the module tree before it loads
    # From the model, the step and the first hidden states: each layer's `step.layer_input`, if it takes one.
    layer_inputs: Callable[[Module, Step, Tensor], list[Tensor]] = field(default=lambda model, step, hidden: [])

    def layer_splits(self, architecture: Architecture) -> dict[str, Split]:
        """`splits` by path from the model, each counting in the heads of its own layer."""
        return {
            f"{self.layers}.{index}.{path}": _in_layer(split, kind.state)
            for index, kind in enumerate(architecture.layers)
            for path, split in self.splits.items()
        }


def _in_layer(split: Split, state: StateSpec) -> Split:
    return replace(split, runs=lambda whole, size: split.runs(state.shard(whole), size))


def find_module(parent: Module, path: str) -> Module | None:
    """None where a layer lacks it, as those of a hybrid do."""
    return reduce(lambda module, name: getattr(module, name, None), filter(None, path.split(".")), parent)


def uniform(config: Config, kind: AttentionKind, context_length: int, kv_heads: int | None = None) -> Architecture:
    """A model whose layers are all alike, by default with as many KV heads as query heads."""
    return Architecture(
        heads=config.num_attention_heads,
        kv_heads=kv_heads or config.num_attention_heads,
        head_dim=head_dim(config),
        context_length=context_length,
        layers=[kind] * config.num_hidden_layers,
    )


def hybrid(
    config: Config, attention: AttentionKind, state: Recurrent, stateless: tuple[str, ...] = ()
) -> list[AttentionKind]:
    """The layers of a model that mixes attention and recurrence, by `layer_types`. `stateless` types do neither."""
    if min(vars(state).values()) < 1 or state.taps < 2 or state.heads % state.groups:
        raise InputError(
            f"This {config.model_type} config's recurrent layers need sizes above 0, a convolution over several "
            f"tokens, and heads that divide among their groups; got {state}."
        )
    kinds = dict.fromkeys(("attention", "full_attention"), attention)
    kinds |= dict.fromkeys(("mamba", "linear_attention"), AttentionKind(state=state))
    kinds |= dict.fromkeys(stateless, AttentionKind(state=Stateless()))
    names = config.layer_types or ["mamba"] * config.num_hidden_layers
    if unknown := sorted(set(names) - kinds.keys()):
        raise InputError(f"This {config.model_type} config has layer_types {unknown}, which are not implemented.")
    return [kinds[name] for name in names]


def require(config: Config, **implemented: object) -> None:
    """Refuse, by name, a config option whose value the family does not implement. A name may have dots."""
    for name, value in implemented.items():
        *parents, last = name.split(".")
        actual = getattr(reduce(getattr, parents, config), last, value)
        if actual != value and (actual or value):  # None and False both mean "off"
            raise InputError(
                f"This {config.model_type} config sets {name}={actual!r}, and only {name}={value!r} is implemented."
            )
