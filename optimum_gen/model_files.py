"""Finds and reads a model's files, in a folder or on the Hub, and says what is wrong with them."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from optimum_gen import adapters, registry
from optimum_gen.checkpoint import (
    INDEX_SUFFIX,
    WEIGHT_FILES,
    Checkpoint,
    is_inside_folder,
    read_json,
    refuse_lfs_pointer,
    shard_names,
)
from optimum_gen.config_fields import IS_TRANSFORMERS_4, Config
from optimum_gen.errors import InputError, first_line, require_integer
from optimum_gen.fallback.limits import plain_architecture, require_causal
from optimum_gen.family import Architecture, Family, Module

logger = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
# Fields of config.json that count something, in their several spellings.
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "head_dim", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_kv_heads", "num_experts_per_tok"),
    *("n_embd", "n_inner", "n_positions", "n_layer", "n_head", "d_model", "max_seq_len", "n_layers", "n_heads"),
)
POSITIVE_NUMBERS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")


def find_architecture(config: Config) -> tuple[Family | None, Architecture]:
    if getattr(config, "quantization_config", None):
        raise InputError("This checkpoint is quantized, which is not supported. Use the original checkpoint.")
    if config.model_type not in registry.model_types():
        require_causal(config)
        return None, plain_architecture(config.get_text_config())
    family = registry.find_family(config.model_type)
    architecture = family.architecture(config)
    if architecture.heads % architecture.kv_heads:
        raise InputError(
            f"The config has {architecture.heads} attention heads, "
            f"which do not divide among its {architecture.kv_heads} key/value heads."
        )
    return family, architecture


class ModelFiles:
    """The files of a local folder or a Hub repository. The Hub's cache locks each, so ranks may fetch together."""

    def __init__(
        self,
        name: str,
        revision: str = "main",
        token: str | None = None,
        trust_remote_code: bool = False,
        subfolder: str = "",
    ) -> None:
        self.name, self.revision, self._trusts_code = name, revision, trust_remote_code
        self.subfolder = "/".join(Path(subfolder or "").parts)
        if not is_inside_folder(self.subfolder):
            raise InputError(f"subfolder must be a path inside {name}; got {subfolder!r}.")
        self.token = (token or "").strip() or None
        self._folder = Path(name) if name and Path(name).is_dir() else None
        self._snapshot: Path | None = None  # in the cache; every file must come from the same commit
        self._is_offline = False
        secret = self.token or (None if self._folder else huggingface_hub.get_token())
        if secret and not (secret.isascii() and secret.isprintable() and " " not in secret):
            # HTTP libraries would quote it in their own error.
            raise InputError("The Hub token holds spaces or other characters that no token has. Copy it again.")
        self._secret = secret

    def find(self, file: str) -> Path | None:
        with self._explaining(file):
            path = self._fetch(file) if self._folder is None else self._folder / self._within(file)
            if path is None or not path.is_file():
                return None
            refuse_lfs_pointer(path)
        return path

    def lacking(self, what: str) -> InputError:
        if self._is_offline:
            return InputError(f"The cache lacks {what} of {self.name}, and the Hub cannot be reached to fetch it.")
        return InputError(f"{self.name} lacks {what}. If its download was cut short, run that again.")

    def read_config(self) -> Config:
        path = self.find("config.json")
        if path is None and self.find(adapters.CONFIG_FILE):
            raise InputError(f"{self.name} is an adapter. Name its base model, and give the adapter to --peft_model.")
        if path is None:
            raise InputError(f"{self.name} has no {self._within('config.json')}. Is the model in another --subfolder?")
        fields = read_json(path)
        model_type = fields.get("model_type")
        with self._explaining("config.json"):
            if model_type in registry.model_types():
                self._trusts_code = False  # a registered family wins over the repository's own code
                _check_numbers(fields, path)
            elif not (self._trusts_code and fields.get("auto_map")) and model_type not in CONFIG_MAPPING:
                raise InputError(self._why_unknown(model_type, has_code=bool(fields.get("auto_map"))))
            if self._trusts_code:
                config = AutoConfig.from_pretrained(self.name, trust_remote_code=True, **self._hub_keywords())
            else:
                config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
            family, _ = find_architecture(config)
        if family is not None:
            self.skeleton(config)  # whatever else is wrong with the config shows now, before weights are fetched
        return config

    def read_generation_config(self, config: Config) -> Any:
        path = self._find_optional("generation_config.json")
        fields = None if path is None else read_json(path)
        with self._explaining("generation_config.json"):
            return GenerationConfig.from_model_config(config) if fields is None else GenerationConfig.from_dict(fields)

    def read_tokenizer(self, trust_remote_code: bool) -> Any:
        # Without its files, transformers 5 would make up an empty tokenizer.
        if not any(map(self.find, TOKENIZER_FILES[:-1])) and not self._find_optional(TOKENIZER_FILES[-1]):
            return None
        with self._explaining("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=trust_remote_code, **self._hub_keywords()
            )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"The tokenizer of {self.name} has no vocabulary: its files are incomplete.")
        return tokenizer

    def skeleton(self, config: Config) -> Module:
        with self._explaining("the model that config.json describes"), torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation="eager", trust_remote_code=self._trusts_code
            )

    def open_checkpoint(self) -> Checkpoint:
        for name in WEIGHT_FILES:
            if whole := self.find(name):
                return Checkpoint.from_folder(whole.parent)
            if index := self.find(name + INDEX_SUFFIX):
                if missing := [shard for shard in shard_names(index) if not self.find(shard)]:
                    raise self.lacking(", ".join(missing))
                return Checkpoint.from_folder(index.parent)
        raise self.lacking(f"the weights ({' or '.join(WEIGHT_FILES)}, whole or sharded)")

    def load_model(self, dtype: torch.dtype, device: torch.device, will_change: bool) -> Module:
        origin = self.open_checkpoint().origin  # which fetches the files, and refuses damaged or unsafe ones
        with self._explaining("the model"), _without_load_report():
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                attn_implementation="eager",
                trust_remote_code=self._trusts_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are in the report
                **{"torch_dtype" if IS_TRANSFORMERS_4 else "dtype": dtype},
                **self._hub_keywords(),
            )
        _check_load_report(report, origin)
        return model.eval().to(device)

    def _hub_keywords(self) -> dict[str, Any]:
        access = {"token": self.token, "local_files_only": self._is_offline}
        return {"revision": self.revision, "subfolder": self.subfolder, **access}

    def _within(self, file: str) -> str:
        return Path(self.subfolder, file).as_posix()

    def _fetch(self, file: str) -> Path | None:
        if (cached := self._cached(file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, **self._hub_keywords()))
        except hub_errors.LocalEntryNotFoundError:
            if self._snapshot is None:
                raise
            self._is_offline = True  # which spares every further file the client's retries
            return None
        except hub_errors.EntryNotFoundError:
            return None
        self._snapshot = self._snapshot or path.parents[self._within(file).count("/")]
        if not path.is_relative_to(self._snapshot):
            raise InputError(f"{self.name} changed on the Hub while it was being fetched. Run this again.")
        return path

    def _cached(self, file: str) -> object:
        """The file's path, a marker if the commit is known to lack it, or None if the cache cannot tell."""
        if self._snapshot is None:
            return None
        return huggingface_hub.try_to_load_from_cache(self.name, self._within(file), revision=self._snapshot.name)

    def _find_optional(self, file: str) -> Path | None:
        path = self.find(file)
        if path is None and self._is_offline and self._cached(file) is None:
            logger.warning(
                "%s of %s is not in the cache, and the Hub cannot be reached to ask for it.", file, self.name
            )
        return path

    def _why_unknown(self, model_type: object, has_code: bool) -> str:
        if has_code:
            return f"{self.name} runs code from its own repository. Read that code, then pass --trust_remote_code."
        if model_type is None:
            return f"config.json of {self.name} names no model_type."
        return f"Model type {model_type!r} is unknown to transformers {transformers.__version__}. Try a newer release."

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
            if "can't allocate memory" in str(error):
                raise
            message = self._hub_fault(error) or f"Cannot read {what} of {self.name}: {_gist(error)}"
            if self._secret is None:
                raise InputError(message) from error
            raise InputError(message.replace(self._secret, "***")) from None  # a traceback could quote the token

    def _hub_fault(self, error: Exception) -> str | None:
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, then pass --token or set HF_TOKEN."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}."
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            is_deep = self.name.count("/") > 1 and self.name[0].isalnum()
            advice = "A folder of a repository goes in --subfolder." if is_deep else "A private model needs --token."
            return f"{self.name!r} is neither a local folder nor a model on the Hub. {advice}"
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            return (
                f"{self.name!r} is not a local folder, is not in the cache, and could not be fetched from the Hub. "
                "Check the name, the network and, for a private or gated model, --token."
            )
        if isinstance(error, hub_errors.HfHubHTTPError) and getattr(error.response, "status_code", None) == 401:
            return f"The Hub did not accept the token for {self.name}. Check --token or HF_TOKEN."
        return None


def _gist(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown."
    # The validation errors of transformers 5 end their first line with a colon, and give the reason on the next.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2]) if first_line(error).endswith(":") else first_line(error)


def _check_numbers(fields: dict[str, Any], path: Path) -> None:
    """transformers takes most nonsense without a word, or fails later in a way that does not name the field."""
    fields = fields | (fields.get("rope_parameters") or {})
    for name in SIZES:
        if fields.get(name) is not None:
            require_integer(f"{name} in {path}", fields[name], least=1)
    if fields.get("sliding_window") is not None:
        require_integer(f"sliding_window in {path}", fields["sliding_window"], least=0)
    for name in POSITIVE_NUMBERS:
        value = fields.get(name)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{name} in {path} must be a number above 0; got {value!r}.")


def _check_load_report(report: dict[str, Any], origin: str) -> None:
    """transformers fills what is missing or misshapen with random values."""
    misshapen = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    for names, fault in ((misshapen, "has the wrong shape for"), (report["missing_keys"], "lacks")):
        if names:
            raise InputError(f"{origin} {fault} {len(names)} of the weights that its config calls for: {min(names)}.")
    if unused := [name for name in report["unexpected_keys"] if name.endswith(".weight")]:
        logger.warning("%s holds %d weights that its config has no place for: %s.", origin, len(unused), min(unused))


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers' own report advises training the weights that it made up."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
