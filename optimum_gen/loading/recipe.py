"""What `optimum-gen quantize` makes of each layer, and the layout of the checkpoint that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass

from optimum_gen.errors import InputError
from optimum_gen.layers.moe import MoeBlock
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.formats.base import Layer, Role, Scheme
from optimum_gen.loading.formats.integers import INT4, INT8, RoundedIntegers
from optimum_gen.loading.matching import match_weights, matrices, tied_paths
from optimum_gen.model.family import Family, Module
from optimum_gen.parallel.plan import Stored

WIDE_GROUP = 64
# An MLP's first layers hold half of a model's weights. Their wider groups pay for the head's 8 bits.
# No decoder layer is raised to 8 bits for accuracy, because Gaudi has no operator for those.
MLP_INPUTS = ("gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "fc_in", "dense_h_to_4h")


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model. By default it gets the weights that `quantize=kind` would run."""

    kind: str
    calibration: Sequence[Sequence[int]] = ()  # rows of tokens, all of one length
    keep_head: bool = False
    portable: bool = False

    def scheme(self, path: str, layer: Layer, is_mixture: bool) -> Scheme | None:
        """None for a layer that stays plain."""
        scheme = RoundedIntegers(self.kind).scheme(layer)
        if (layer.role is Role.HEAD and self.keep_head) or (self.portable and scheme != INT4):
            return None
        if scheme == INT4 and is_mixture and (self.calibration or self.portable):
            return INT4._replace(has_zeros=False)  # other runners read no zeros for experts
        may_widen = scheme == INT8 or (scheme == INT4 and path.rpartition(".")[2] in MLP_INPUTS)
        if scheme and may_widen and self.calibration and not self.portable and layer.shape[1] % WIDE_GROUP == 0:
            return scheme._replace(group=WIDE_GROUP)
        return scheme


class Layout:
    """The tensors to write. They keep the names that they are stored under, but stacked experts go one by one."""

    def __init__(
        self, model: Module, family: Family, checkpoint: Checkpoint, transposed: set[str], recipe: Recipe
    ) -> None:
        matches, layers = match_weights(model, family, checkpoint, transposed, None), matrices(model, family)
        tie, is_mixture = tied_paths(model), any(layer.role is Role.EXPERT for layer in layers.values())
        schemes = {path: recipe.scheme(path, layer, is_mixture) for path, layer in layers.items()}
        if tie:
            schemes[tie[0]] = schemes[tie[1]]
        self.is_tied = bool(tie)
        self.parameters = sum(
            each.numel() for name, each in model.named_parameters() if not tie or name != f"{tie[1]}.weight"
        )

        expert_names = _expert_names(model, family)
        used = {match.place.name for match in matches.values()}
        self.tensors = {name: Stored(name) for name in checkpoint.names() if name not in used}  # by the name to write
        self.names: dict[str, str] = {}  # from a layer's path in the model to the one that is written
        for name, (place, _) in matches.items():
            path = name.removesuffix(".weight")
            if place.shape:
                written = expert_names[name]
            elif path in tie or name == f"{model.base_model_prefix}.{place.name}":
                written = name  # a tied weight is stored under either name, and a model without its head has no prefix
            else:
                written = place.name
            if path not in tie[1:]:
                self.tensors[written] = place
            if path in layers:
                self.names[path] = written.removesuffix(".weight")
            if schemes.get(path) and name in transposed:
                raise InputError(
                    f"{place.name} is stored transposed, which other runners cannot read quantized. "
                    f"Use --quantize {recipe.kind} where you run this model."
                )
        # Both go by the paths that are written. A tied head is among them, although only the embedding is stored.
        self.schemes = {written: scheme for path, written in self.names.items() if (scheme := schemes[path])}
        self.roles = {written: layers[path].role for path, written in self.names.items()}
        stored_matrices = (name for name, place in self.tensors.items() if checkpoint.stored(place.name).dim() == 2)
        plain = {name.removesuffix(".weight") for name in stored_matrices if name.endswith(".weight")}
        self.ignored = sorted((plain | self.roles.keys()) - self.schemes.keys())

    def schemes_of(self, *roles: Role) -> set[Scheme | None]:
        return {self.schemes.get(path) for path, role in self.roles.items() if role in roles}


def _expert_names(model: Module, family: Family) -> dict[str, str]:
    """What a checkpoint that keeps experts one by one calls their tensors. Those like Mixtral's say w1 to w3."""
    spelling = 0 if family.moe == "block_sparse_moe" else 1
    return {
        name: family.stored_names(places[spelling].name)[0]
        for path, module in model.named_modules()
        if isinstance(module, MoeBlock)
        for name, places in module.stored_experts(path).items()
    }
