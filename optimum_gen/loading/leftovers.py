"""Stored tensors that nothing reads. Those of the language model itself stop the load, as they would change answers."""

import logging
import re
from collections.abc import Iterable

from optimum_gen.errors import InputError
from optimum_gen.loading.checkpoint import Checkpoint, some
from optimum_gen.model.family import Module

logger = logging.getLogger(__name__)

# Masks and position tables, which older versions of transformers saved and every version computes.
COMPUTED = re.compile(
    r"(^|\.)((attn|attention|transformer)\.(masked_)?bias|attn\.(causal_mask|embed_positions)|position_ids"
    r"|embed_positions\.(weights|_float_tensor)|rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached))$"
)
# What fairseq and Transformer Engine store about the training run.
BOOKKEEPING = re.compile(r"(^|\.)(decoder\.version|_extra_state)$")
CACHE_SCALES = re.compile(  # for quantized attention, which ours is not
    r"\.(q|k|v|kv|prob)_(scale|zero_point)$|\.([kv]_cache|matmul_(qk|av)|fused_scaled_dot_product_attention)\."
)
# Modules that may lie inside the base model, and that a step over text never reaches. MTP is multi-token prediction.
NOT_FOR_TEXT = re.compile(r"vision|visual|image|audio|projector|vqmodel|(^|\.)mtp[._]")


def check_leftovers(names: Iterable[str], checkpoint: Checkpoint, model: Module, used: Iterable[str] = ()) -> None:
    """Refuses `names` that lie inside `model`, and warns of those beside it, such as a reward model's head.

    `used` are the stored names of the model's weights, which may call its parts otherwise than the model does.
    """
    left = [name for name in sorted(names) if not changes_nothing(name, checkpoint, model)]
    parts = {name for owner in (model, model.base_model) for name, _ in owner.named_children()}
    parts |= {name.partition(".")[0] for name in used}
    if inside := [name for name in left if name.partition(".")[0] in parts and not NOT_FOR_TEXT.search(name)]:
        raise InputError(
            f"{checkpoint.origin} holds {_one_of_each_kind(inside)}, for which its config has no use. Without them the "
            "answers could be wrong. Make config.json declare them (its biases, layer count or quantization_config), "
            "or remove them from the weights."
        )
    if left:
        logger.warning(
            "%s holds tensors that are no part of the language model, and are not used: %s.",
            checkpoint.origin,
            _one_of_each_kind(left),
        )


def changes_nothing(name: str, checkpoint: Checkpoint, model: Module) -> bool:
    """Whether a stored tensor that the model has no place for can be left out without harm."""
    if COMPUTED.search(name) or BOOKKEEPING.search(name) or CACHE_SCALES.search(name):
        return True
    if name.endswith(".bias") and name in checkpoint and not checkpoint.stored(name).any():
        return True  # some writers give every layer a bias
    return _is_in_prediction_layer(name, model)


def _is_in_prediction_layer(name: str, model: Module) -> bool:
    """The layers that predict further tokens are stored after the last one."""
    config, layer = model.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", name)
    count = getattr(config, "num_nextn_predict_layers", None)
    if layer is None or not count:
        return False
    return config.num_hidden_layers <= int(layer[1]) < config.num_hidden_layers + count


def _one_of_each_kind(names: list[str]) -> str:
    """One of each kind comes first, so that many stray biases cannot hide a scale."""
    firsts = set({re.sub(r"\d+", "", name): name for name in reversed(names)}.values())
    return some(sorted(names, key=lambda name: name not in firsts), most=8)
