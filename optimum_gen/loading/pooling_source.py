"""The source of a model that embeds or reranks, and the choice between that and one that generates."""

from typing import Any

from transformers import GenerationConfig

from optimum_gen.errors import InputError
from optimum_gen.loading.checkpoint import read_json
from optimum_gen.loading.config_checks import check_numbers
from optimum_gen.loading.files import ModelFiles
from optimum_gen.loading.pooling_config import MODULES_FILE, read_pooling_config
from optimum_gen.loading.source import Source, choose_tokenizer
from optimum_gen.model import registry
from optimum_gen.model.config_fields import Config
from optimum_gen.model.encoder import ENCODER_TYPES, encoder_architecture
from optimum_gen.model.family import Architecture, Family
from optimum_gen.options import Options

POOLING_CLASSES = {"AutoModel", "AutoModelForSequenceClassification"}  # as entries of auto_map


class PoolingSource(Source):
    """An encoder, or a decoder family whose last states are pooled. Only the latter has a `family`."""

    def __init__(self, config: Config, tokenizer: Any, files: ModelFiles, task: str) -> None:
        self.is_encoder = config.model_type in ENCODER_TYPES
        super().__init__(config, GenerationConfig(), tokenizer, files)
        self.files = files
        self.pooling = read_pooling_config(files, self.config, task, self.is_encoder)

    def _find_architecture(self, config: Config, runs_own_code: bool) -> tuple[Family | None, Architecture]:
        if self.is_encoder:
            return None, encoder_architecture(config)
        return super()._find_architecture(config, runs_own_code)


def open_source(
    name: str,
    options: Options,
    *,
    model_revision: str = "main",
    token: str | None = None,
    trust_remote_code: bool = False,
    trust_remote_code_tokenizer: bool = False,
    tokenizer: Any = None,
    subfolder: str = "",
) -> Source:
    """The source of a named model, for the task that the options ask for or that its files show."""
    files = ModelFiles(name, model_revision, token, trust_remote_code, subfolder)
    path = files.find("config.json")
    fields = {} if path is None else read_json(path)
    task = options.task or _stored_task(files, fields)
    if task == "generate" or path is None:
        return Source.from_files(files, tokenizer, trust_remote_code_tokenizer, options.peft_model)

    _refuse_unfit(files, fields, task)
    if fields["model_type"] in ENCODER_TYPES:
        check_numbers(fields, path)
        files.stored_fields = fields
        with files.explaining("config.json"):
            config = files.build_config()
    else:
        config = files.read_config()
    tokenizer = choose_tokenizer(files, tokenizer, trust_remote_code or trust_remote_code_tokenizer)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer, and it needs one to {task}. Name one with --tokenizer.")
    return PoolingSource(config, tokenizer, files, task)


def _is_classifier(fields: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(fields.get("architectures"))


def _stored_task(files: ModelFiles, fields: dict[str, Any]) -> str:
    model_type = fields.get("model_type")
    is_encoder = model_type in ENCODER_TYPES and not fields.get("is_decoder")
    if not is_encoder and model_type not in registry.model_types():
        return "generate"
    if _is_classifier(fields):
        return "rerank"
    return "embed" if is_encoder or files.probe(MODULES_FILE) else "generate"


def _refuse_unfit(files: ModelFiles, fields: dict[str, Any], task: str) -> None:
    model_type = fields.get("model_type")
    if model_type not in ENCODER_TYPES and model_type not in registry.model_types():
        raise InputError(
            f"Model type {model_type!r} cannot {task} here. "
            f"The encoders {', '.join(ENCODER_TYPES)} can, and so can the decoder families."
        )
    # Such code often makes a decoder's attention two-way, under the family's own model_type.
    own_classes = fields.get("auto_map") or ()
    if own_classes and (files.trust_remote_code or not POOLING_CLASSES.isdisjoint(own_classes)):
        raise InputError(f"{files.name} is defined by its repository's own code, which cannot {task} here.")
    if files.holds_adapter:
        raise InputError(f"{files.name} holds an adapter. To {task} with it, merge it into the weights first.")
    if task == "rerank" and not _is_classifier(fields):
        raise InputError(f"{files.name} cannot rerank, since it has no head for sequence classification. It can embed.")
    if task == "embed" and _is_classifier(fields):
        raise InputError(f"{files.name} is a classifier. It can rerank or classify, and cannot embed.")
    if model_type in ENCODER_TYPES and fields.get("quantization_config"):
        raise InputError(f"{files.name} is quantized, and an encoder runs only from plain weights.")
