"""What a checkpoint's sentence-transformers files say: how token states become an embedding or a score."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from optimum_gen.errors import InputError, require_integer
from optimum_gen.files.text import read_text
from optimum_gen.loading.checkpoint import is_inside_folder, read_json
from optimum_gen.loading.files import ModelFiles
from optimum_gen.model.config_fields import Config
from optimum_gen.model.pooler import ACTIVATIONS, POOLING_MODES

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
# Older files have a switch for each mode. The vectors of several modes are joined in this order.
MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Settings of the first module that change the tokens or the model, and that are not implemented.
UNSUPPORTED_SETTINGS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)


@dataclass(frozen=True)
class DenseConfig:
    """A linear layer behind the pooling, whose weights lie in a folder of their own."""

    folder: str
    inputs: int
    outputs: int
    has_bias: bool
    activation: str


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """How a model that does not generate reads a text, and what it makes of the last layer's states."""

    task: str  # "embed" or "rerank"
    size: int  # of an embedding, or the number of labels
    modes: tuple[str, ...] = ()
    includes_prompt: bool = True  # whether a prompt's tokens are pooled too
    dense: tuple[DenseConfig, ...] = ()
    normalizes: bool = False
    truncate_dim: int | None = None  # how many leading numbers of an embedding are kept, after any normalizing
    activation: str = "Identity"  # of a score
    max_length: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def read_pooling_config(files: ModelFiles, config: Config, task: str, is_encoder: bool) -> PoolingConfig:
    """A module or a setting that is not implemented is refused, since leaving it out would change the answer."""
    modules = _read_modules(files)
    model = _read_optional(files, MODEL_FILE) if modules else {}
    transformer = _read_optional(files, TRANSFORMER_FILE) if modules else {}
    _check_transformer(files, transformer)
    shared: dict[str, Any] = {
        "task": task,
        "max_length": transformer.get("max_seq_length"),
        "lowercases": bool(transformer.get("do_lower_case")),
        "prompts": {name: text or "" for name, text in (model.get("prompts") or {}).items()},
        "default_prompt_name": model.get("default_prompt_name"),
    }
    if task == "rerank":
        if modules[1:]:
            raise _unsupported(files, f"the module {modules[1][0]} behind a classifier")
        if shared["default_prompt_name"]:
            raise _unsupported(files, "a default prompt for a classifier")
        return PoolingConfig(size=config.num_labels, activation=_score_activation(files, config, model), **shared)
    if not modules:
        return PoolingConfig(size=config.hidden_size, modes=("mean" if is_encoder else "lasttoken",), **shared)
    fields = _embedding_fields(files, config, modules[1:])
    if (truncate_dim := model.get("truncate_dim")) is not None:
        require_integer(f"truncate_dim in {MODEL_FILE}", truncate_dim, least=1)
        fields |= {"truncate_dim": truncate_dim, "size": min(fields["size"], truncate_dim)}
    return PoolingConfig(**fields, **shared)


def _read_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Each module's class and folder, in order. Empty for a plain transformers checkpoint."""
    path = files.find_optional(MODULES_FILE)
    if path is None:
        return []
    with files.explaining(MODULES_FILE):
        entries = [(entry["type"], entry["path"]) for entry in json.loads(read_text(path))]
        for kind, folder in entries:
            if not kind.startswith("sentence_transformers."):
                raise _unsupported(files, f"the module {kind}")
            if not is_inside_folder(folder):
                raise InputError(f"{MODULES_FILE} of {files.name} names {folder!r}, which is outside the model.")
    modules = [(kind.rpartition(".")[2], folder) for kind, folder in entries]
    if modules[:1] != [("Transformer", "")]:
        raise _unsupported(files, "a first module other than the transformer beside config.json")
    return modules


def _read_optional(files: ModelFiles, name: str) -> dict[str, Any]:
    path = files.find_optional(name)
    return {} if path is None else read_json(path)


def _read_module_config(files: ModelFiles, folder: str) -> dict[str, Any]:
    [path] = files.find_all([str(PurePosixPath(folder, "config.json"))])
    return read_json(path)


def _check_transformer(files: ModelFiles, fields: dict[str, Any]) -> None:
    if fields.get("max_seq_length") is not None:
        require_integer(f"max_seq_length in {TRANSFORMER_FILE}", fields["max_seq_length"], least=2)
    for name in UNSUPPORTED_SETTINGS:
        if fields.get(name):
            raise _unsupported(files, name)
    if fields.get("transformer_task") not in (None, "feature-extraction", "sequence-classification"):
        raise _unsupported(files, f"the transformer_task {fields['transformer_task']!r}")
    if "message" in (fields.get("modality_config") or ()):
        raise _unsupported(files, "a chat template around each text")


def _embedding_fields(files: ModelFiles, config: Config, modules: list[tuple[str, str]]) -> dict[str, Any]:
    """From the modules behind the transformer: Pooling, any number of Dense, and perhaps Normalize."""
    kinds = [kind for kind, _ in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    between = modules[1:-1] if normalizes else modules[1:]
    if kinds[:1] != ["Pooling"] or any(kind != "Dense" for kind, _ in between):
        raise _unsupported(files, f"the modules {', '.join(['Transformer', *kinds])}")
    pooling = _read_module_config(files, modules[0][1])
    named = pooling.get("pooling_mode") or [mode for switch, mode in MODE_SWITCHES.items() if pooling.get(switch)]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    for mode in modes:
        if mode not in POOLING_MODES:
            raise _unsupported(files, f"the pooling mode {mode!r}")
    dense = tuple(_read_dense(files, folder) for _, folder in between)
    # OPT projects its last states to another width.
    size = len(modes) * getattr(config, "word_embed_proj_dim", config.hidden_size)
    for layer in dense:
        if layer.inputs != size:
            raise InputError(f"{layer.folder} of {files.name} takes {layer.inputs} features, but gets {size}.")
        size = layer.outputs
    includes_prompt = pooling.get("include_prompt", True)
    return {"size": size, "modes": modes, "includes_prompt": includes_prompt, "dense": dense, "normalizes": normalizes}


def _read_dense(files: ModelFiles, folder: str) -> DenseConfig:
    fields = _read_module_config(files, folder)
    features = {fields.get("module_input_name"), fields.get("module_output_name")}
    if fields.get("use_residual") or features - {None, "sentence_embedding"}:
        raise _unsupported(files, f"a residual or other features in {folder}")
    activation = _activation(files, fields.get("activation_function", "torch.nn.Tanh"))
    with files.explaining(f"{folder}/config.json"):
        return DenseConfig(folder, fields["in_features"], fields["out_features"], fields.get("bias", True), activation)


def _score_activation(files: ModelFiles, config: Config, model: dict[str, Any]) -> str:
    """Releases of sentence-transformers have kept it in three places. The newest counts."""
    named = (
        model.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named:
        return _activation(files, named)
    return "Sigmoid" if config.num_labels == 1 else "Identity"


def _activation(files: ModelFiles, path: object) -> str:
    """The name in `ACTIVATIONS` of a class of torch. Nothing that a checkpoint names is imported."""
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.nn") or name not in ACTIVATIONS:
        raise _unsupported(files, f"the activation {path!r}")
    return name


def _unsupported(files: ModelFiles, what: str) -> InputError:
    return InputError(f"The sentence-transformers files of {files.name} ask for {what}, which is not implemented.")
