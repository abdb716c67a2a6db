"""transformers' model without weights, and whether its output head is its embedding, as its config may say."""

import copy
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, modeling_utils

from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, Config
from optimum_gen.model.family import Module

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 1024  # so a comparison copies little, and reads no further than the first difference
_latest: dict[object, Module] = {}  # of the last config asked for


def meta_model(config: Config, trusts_code: bool = False) -> Module:
    """The checks, the plan and the loader all ask for one config's, which is built once. Change only a copy of it."""
    key = (type(config), repr(config.to_dict()), trusts_code)
    if (model := _latest.get(key)) is None:
        with torch.device("meta"), _without_initializing():
            own = copy.deepcopy(config)
            model = AutoModelForCausalLM.from_config(own, attn_implementation="eager", trust_remote_code=trusts_code)
        if IS_TRANSFORMERS_4:
            model.tie_weights()  # which is part of initializing
        _latest.clear()
        _latest[key] = model
    return model


def _without_initializing() -> AbstractContextManager[object]:
    """transformers 4 cannot initialize a layer norm that has no bias, although it loads one."""
    return vars(modeling_utils)["no_init_weights"]() if IS_TRANSFORMERS_4 else nullcontext()


def stored_apart(model: Module, checkpoint: Checkpoint, stored_names: Callable[[str], list[str]]) -> list[Tensor]:
    """The embedding and the head, if they should be tied but are stored and differ. transformers 5 uses both, too."""
    if not getattr(model.config, "tie_word_embeddings", False) or model.get_output_embeddings() is None:
        return []
    paths = {module: path for path, module in model.named_modules()}
    tensors = []
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        name = checkpoint.find(stored_names(f"{paths.get(module)}.weight"), model.base_model_prefix)
        if name is None or checkpoint.stored(name).is_meta:
            return []
        tensors.append(checkpoint.stored(name))
    if _are_equal(*tensors):
        return []
    logger.warning(
        "The config sets tie_word_embeddings, but %s holds its own %s, which is used.", checkpoint.origin, name
    )
    return tensors


def is_tied(model: Module) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return head is not None and head is getattr(model.get_input_embeddings(), "weight", None)


def untie(model: Module, embedding: Tensor, head: Tensor) -> None:
    for module, stored in ((model.get_input_embeddings(), embedding), (model.get_output_embeddings(), head)):
        module.weight = nn.Parameter(stored.to(module.weight), requires_grad=False)
    model.config.tie_word_embeddings = False


def tied(config: Config) -> Config:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = True
    return config


def untied(config: Config) -> Config:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = False
    return config


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if first.data_ptr() == second.data_ptr():
        return True
    blocks = zip(first.split(ROWS_AT_ONCE), second.split(ROWS_AT_ONCE), strict=True)
    return all(torch.equal(one.to("cpu", torch.float32), other.to("cpu", torch.float32)) for one, other in blocks)
