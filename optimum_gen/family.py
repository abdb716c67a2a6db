"""What a file in models/ declares. docs/adding-a-family.md walks through one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from optimum_gen.config_fields import Config
from optimum_gen.errors import InputError
from optimum_gen.layers.moe import Mixture
from optimum_gen.layers.rotary import Rope
from optimum_gen.layers.step import Step
from optimum_gen.parallel.plan import Split

Module = Any  # one of transformers' modules, whose children differ by family


@dataclass(frozen=True)
class AttentionKind:
    """What one layer's attention does. Layers of a kind share a mask and rotary tables."""

    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None  # of the scores; 1 / sqrt(head_dim) by default
    softcap: float | None = None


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

    @property
    def depends_on_length(self) -> bool:
        """Whether a token's keys change with the length of the text that it is read in."""
        return any(kind.rope and kind.rope.trained_length for kind in self.layers)


@dataclass(frozen=True, kw_only=True)
class Family:
    """Paths in `forwards`, `splits`, `attention` and `moe` start at a decoder layer; the others at the model."""

    architecture: Callable[[Config], Architecture]
    embed: Callable[[Module, Step], Tensor]
    layers: str
    attention: str
    final_norm: str
    forwards: Mapping[str, Callable[..., Tensor]]
    splits: Mapping[str, Split]
    moe: str = "mlp"  # where the shared block goes, in the layers of `Architecture.mixture`
    stored_names: Callable[[str], list[str]] = field(default=lambda name: [name])  # where checkpoints keep a weight
    # Config fields of the tiny models that the tests and `optimum-gen check` run: one variant per code path.
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"default": {}})


def require(config: Config, **implemented: object) -> None:
    """Refuse, by name, a config option whose value the family does not implement."""
    for name, value in implemented.items():
        if getattr(config, name, value) != value:
            raise InputError(
                f"This {config.model_type} config sets {name}={getattr(config, name)!r}, "
                f"and only {name}={value!r} is implemented."
            )
