"""The second model of a run, which drafts tokens: read and checked before any weight is fetched."""

import copy
import dataclasses
from typing import Any

from transformers import GenerationConfig

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError
from optimum_gen.loading import prediction_head
from optimum_gen.loading.build import load_decoder
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.files import ModelFiles
from optimum_gen.loading.formats import weight_format
from optimum_gen.loading.source import Source
from optimum_gen.model.config_fields import Config
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.family import Architecture, Family
from optimum_gen.options import Options

MOST_PADDING = 1024  # token ids


@dataclasses.dataclass(frozen=True)
class Assistant:
    """A draft model or, with `is_head`, the multi-token-prediction head of the checkpoint in `source`."""

    source: Source
    config: Config
    family: Family
    architecture: Architecture
    is_head: bool = False

    def own(self, options: Options) -> Options:
        """The run's options, as they apply to it."""
        quantize = options.quantize if self.is_head else options.assistant_quantize
        return dataclasses.replace(options, quantize=quantize, count_expert_load=False)

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a model's checkpoint that lacks the head, before its weights are read."""
        if self.is_head:
            prediction_head.find(checkpoint, self.family, len(self.source.architecture.layers))

    def load(self, model: Decoder) -> Decoder:
        device: Device = copy.copy(model.device)
        device.options = self.own(device.options)
        if self.is_head:
            return prediction_head.load(self.config, self.family, self.source.stored_checkpoint(), device, model)
        checkpoint = self.source.open_checkpoint()
        return load_decoder(self.source.config, self.family, self.architecture, checkpoint, device, model.group)


def find_assistant(options: Options, model: Source, ranks: int, token: str | None = None) -> Assistant | None:
    """None also for a model without a family, whose engine says which options have no effect."""
    is_wanted = options.use_mtp or options.assistant_model is not None
    if not is_wanted and (options.num_assistant_tokens or options.num_assistant_tokens_schedule != "heuristic"):
        raise InputError("num_assistant_tokens and its schedule need assistant_model or use_mtp.")
    if options.assistant_quantize and options.assistant_model is None:
        raise InputError("assistant_quantize needs assistant_model.")
    if model.family is None or not is_wanted:
        return None
    if model.architecture.is_recurrent:
        raise InputError(
            f"{'use_mtp' if options.use_mtp else 'assistant_model'} cannot draft for {model.model_type}: its recurrent "
            "state cannot be rewound when a draft is rejected."
        )
    if options.use_mtp:
        config, family = prediction_head.describe(model.config, model.family)
        return Assistant(model, config, family, family.architecture(config), is_head=True)
    try:
        draft = _read(options.assistant_model, token, wants_tokenizer=model.tokenizer is not None)
        if draft.family is None:
            raise InputError(f"A draft model needs a built-in family, and {draft.model_type!r} has none.")
        if draft.architecture.is_recurrent:
            raise InputError(f"The recurrent state of {draft.model_type} cannot be rewound when a draft is rejected.")
        _check_tokens(model, draft)
        draft.architecture.shard(0, ranks)
        weight_format(draft.config, options.assistant_quantize)
    except InputError as error:
        raise InputError(
            f"assistant_model: {str(error).replace('out quantize=', 'out assistant_quantize=')}"
        ) from error
    return Assistant(draft, draft.config, draft.family, draft.architecture)


def _read(given: Any, token: str | None, wants_tokenizer: bool) -> Source:
    if not isinstance(given, str):
        return Source.from_model(given, None)
    files = ModelFiles(given, token=token)
    config = files.read_config()
    return Source(config, GenerationConfig(), files.read_tokenizer(False) if wants_tokenizer else None, files)


def _check_tokens(model: Source, draft: Source) -> None:
    """Added tokens may differ, as they do between a family's releases. Without two tokenizers only sizes tell."""
    if model.tokenizer is None or draft.tokenizer is None:
        sizes = draft.config.vocab_size, model.config.vocab_size
        if abs(sizes[0] - sizes[1]) > MOST_PADDING or sizes[0] < getattr(model.tokenizer, "vocab_size", 0):
            raise InputError("It has {} token ids and the model {}, so it has another tokenizer.".format(*sizes))
        return
    tokenizers = draft.tokenizer, model.tokenizer
    added = {token for each in tokenizers for token in each.added_tokens_decoder}
    own, wanted = ({token: text for text, token in each.get_vocab().items()} for each in tokenizers)
    if differing := [token for token in (own.keys() | wanted.keys()) - added if own.get(token) != wanted.get(token)]:
        token = min(differing)
        raise InputError(
            f"It has another tokenizer than the model: token {token} is {own.get(token)!r} in it and "
            f"{wanted.get(token)!r} in the model's. Choose a smaller model of the same series."
        )
