"""The catalog of a model that runs through transformers' own code."""

from torch import Tensor, nn

from optimum_gen.errors import InputError
from optimum_gen.loading.leftovers import COMPUTED
from optimum_gen.loading.updating.catalog import Catalog, Target
from optimum_gen.model.family import Module

OTHER_CODE = {"transformers_modules": "its repository's own code", "optimum.habana": "optimum-habana"}


def plain_catalog(model: Module) -> Catalog:
    """By the names in the model's `state_dict`."""
    _refuse_derived_weights(model)
    names_of: dict[Tensor, list[str]] = {}
    spare = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            names_of.setdefault(tensor, []).append(name)
        else:  # a table of positions or a mask, which training leaves alone
            spare.add(name)

    targets: dict[str, list[Target]] = {}
    for tensor, names in names_of.items():
        is_buffer = not isinstance(tensor, nn.Parameter)
        target = Target(
            model, names[0], tuple(tensor.shape), tensor.dtype, is_tied=len(names) > 1, may_be_infinite=is_buffer
        )
        targets |= {name: [target] for name in names}

    def respell(name: str) -> str:
        """A checkpoint of the model without its head has no prefix."""
        prefixed = f"{model.base_model_prefix}.{name}"
        return prefixed if name not in targets and prefixed in targets else name

    return Catalog(targets, is_spare=lambda name, _: name in spare or bool(COMPUTED.search(name)), respell=respell)


def _refuse_derived_weights(model: Module) -> None:
    """Some models rescale or normalize their weights once, at their first step. They would not do so for new ones."""
    for module in model.modules():
        for package, code in OTHER_CODE.items():
            if type(module).__module__.startswith(package):
                raise InputError(
                    f"update_weights cannot change a model that runs through {code}, which may keep values that it "
                    "has derived from the old weights. Load a new Generator."
                )
        if getattr(module, "layers_are_rescaled", False):
            raise InputError(
                f"update_weights cannot change a {model.config.model_type} model, which has rescaled its weights. "
                "Load a new Generator."
            )
