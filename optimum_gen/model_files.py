"""Finds and reads a model's files, in a folder or on the Hub, and says what is wrong with them."""

import copy
import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import responses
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
    warn_of_unused,
)
from optimum_gen.config_checks import check_numbers, check_rope
from optimum_gen.config_fields import IS_TRANSFORMERS_4, Config, restate_rope
from optimum_gen.errors import InputError, first_line
from optimum_gen.fallback.limits import plain_architecture, require_causal
from optimum_gen.family import Architecture, Family, Module, require
from optimum_gen.generation_config import check_forms, settings_in_config, warn_of_overruled

logger = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
HUB_REFUSALS = {
    403: "The token may lack the permission, or the repository may be disabled.",
    429: "That is its rate limit: wait, or pass --token or set HF_TOKEN.",
}


def find_architecture(config: Config) -> tuple[Family | None, Architecture]:
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
        raise InputError("This checkpoint is quantized, which is not supported. Use the original checkpoint.")
    if config.model_type not in registry.model_types():
        require_causal(config)
        return None, plain_architecture(config.get_text_config())
    require(config, is_causal=True)
    if config.to_dict().get("per_layer_config"):
        raise InputError(f"This {config.model_type} config sets per_layer_config, which is not implemented.")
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
        self._fields: dict[str, Any] = {}  # of config.json
        self._skeleton: Module = None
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
        if path is None and self.holds_adapter:
            raise self._only_an_adapter()
        if path is None:
            raise InputError(f"{self.name} has no {self._within('config.json')}. Is the model in another --subfolder?")
        self._fields = fields = read_json(path)
        model_type = fields.get("model_type")
        if self._trusts_code and self._probe("custom_generate/generate.py"):
            logger.warning("custom_generate/generate.py of %s is not applied: tokens are picked as usual.", self.name)
        with self._explaining("config.json"):
            if model_type in registry.model_types():
                if self._trusts_code and fields.get("auto_map"):
                    logger.warning("The model code of %s is not used: the %s family runs it.", self.name, model_type)
                self._trusts_code = False
                check_numbers(fields, path)
            elif not (self._trusts_code and fields.get("auto_map")) and model_type not in CONFIG_MAPPING:
                raise InputError(self._why_unknown(model_type, has_code=bool(fields.get("auto_map"))))
            config = self._build_config()
            check_rope(fields, config, path)
            family, _ = find_architecture(config)
            if family is None:
                restate_rope(config.get_text_config())
        if family is not None:
            self.skeleton(config)  # whatever else is wrong with the config shows now, before weights are fetched
        return config

    def read_generation_config(self, config: Config) -> Any:
        path = self._find_optional("generation_config.json")
        with self._explaining("config.json" if path is None else path.name):
            fields = settings_in_config(self._fields) if path is None else read_json(path)
            check_forms(fields)
            if path is None:  # transformers 5 has dropped the settings from `config`
                generation_config = GenerationConfig.from_model_config(config)
                vars(generation_config).update(fields)
            else:
                generation_config = GenerationConfig.from_dict(fields)
            warn_of_overruled(self._fields, generation_config)
        return generation_config

    @functools.cached_property
    def holds_adapter(self) -> bool:
        return self._probe(adapters.CONFIG_FILE) is not None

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
        for file in ("chat_template.json", "processor_config.json"):  # where a processor keeps its template
            if not tokenizer.chat_template and (path := self._probe(file)):
                tokenizer.chat_template = read_json(path).get("chat_template")
        return tokenizer

    def skeleton(self, config: Config) -> Module:
        """The model without weights. It is built once, unless the config comes to untie its head."""
        if self._skeleton is None or _ties(self._skeleton.config) != _ties(config):
            with self._explaining("the model that config.json describes"), torch.device("meta"):
                self._skeleton = AutoModelForCausalLM.from_config(
                    copy.deepcopy(config), attn_implementation="eager", trust_remote_code=self._trusts_code
                )
        return self._skeleton

    def open_checkpoint(self) -> Checkpoint:
        names = [name + suffix for name in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX)]
        if (named := self._fields.get("transformers_weights")) is not None:
            if not is_inside_folder(named):
                raise InputError(f"transformers_weights in config.json must name a file of the model; got {named!r}.")
            names = [named]
        for name in names:
            if path := self.find(name):
                parts = shard_names(path) if name.endswith(INDEX_SUFFIX) else [name]
                files = {part: self.find(part) for part in parts}
                if missing := [part for part in parts if files[part] is None]:
                    raise self.lacking(", ".join(missing))
                return Checkpoint.from_folder(path.parent, list(filter(None, files.values())))
        if self.holds_adapter:
            raise self._only_an_adapter()
        raise self.lacking(f"the weights ({named or ' or '.join(WEIGHT_FILES)}, whole or sharded)")

    def load_model(self, dtype: torch.dtype, device: torch.device, will_change: bool) -> Module:
        checkpoint = self.open_checkpoint()  # which fetches the files, and refuses damaged or unsafe ones
        with self._explaining("the model"), _without_load_report():
            config = self._build_config()  # anew, since optimum-habana may have replaced its class
            restate_rope(config.get_text_config())
            loader, name = AutoModelForCausalLM, self.name
            keywords = {"config": config, "trust_remote_code": self._trusts_code, **self._hub_keywords()}
            if self.holds_adapter:  # given the name, transformers would apply it wherever peft is installed
                skeleton = self.skeleton(config)
                tensors = {each: checkpoint.tensor(each) for each in checkpoint.names()}
                loader, name, keywords = type(skeleton), None, {"config": skeleton.config, "state_dict": tensors}
            model, report = loader.from_pretrained(
                name,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are in the report
                **{"torch_dtype" if IS_TRANSFORMERS_4 else "dtype": dtype},
                **keywords,
            )
        _check_load_report(report, checkpoint.origin)
        vars(model).pop("generate", None)  # the repository's custom_generate
        return model.eval().to(device)

    def _build_config(self) -> Config:
        if self._trusts_code:
            return AutoConfig.from_pretrained(self.name, trust_remote_code=True, **self._hub_keywords())
        return AutoConfig.from_pretrained(self.find("config.json"), trust_remote_code=False)

    def _only_an_adapter(self) -> InputError:
        return InputError(f"{self.name} is an adapter. Name its base model, and give the adapter to --peft_model.")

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
        except hub_errors.LocalEntryNotFoundError as error:
            if self._snapshot is None or _hub_status(error) in range(400, 500):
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

    def _probe(self, file: str) -> Path | None:
        """For a file that few models have. A model that is in the cache must run while the Hub refuses to say."""
        with suppress(InputError):
            return self.find(file)
        return None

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
            message = self._hub_fault(error, what) or f"Cannot read {what} of {self.name}: {_gist(error)}"
            if self._secret is None:
                raise InputError(message) from error
            raise InputError(message.replace(self._secret, "***")) from None  # a traceback could quote the token

    def _hub_fault(self, error: Exception, what: str) -> str | None:
        if isinstance(error, hub_errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, then pass --token or set HF_TOKEN."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}."
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            is_deep = self.name.count("/") > 1 and self.name[0].isalnum()
            advice = "A folder of a repository goes in --subfolder." if is_deep else "A private model needs --token."
            return f"{self.name!r} is neither a local folder nor a model on the Hub. {advice}"
        if (status := _hub_status(error)) in HUB_REFUSALS or status in range(500, 600):
            advice = HUB_REFUSALS.get(status, "Try again later.")
            return f"The Hub answered {status} ({_hub_words(error)}) for {what} of {self.name}. {advice}"
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            return (
                f"{self.name!r} is not a local folder, is not in the cache, and could not be fetched from the Hub. "
                "Check the name, the network and, for a private or gated model, --token."
            )
        if status == 401:
            return f"The Hub did not accept the token for {self.name}. Check --token or HF_TOKEN."
        return None


def _ties(config: Config) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def _hub_response(error: BaseException | None) -> Any:
    """The Hub's client and transformers report a refusal as a lack of connection, and keep it as the cause."""
    while error is not None and not isinstance(error, hub_errors.HfHubHTTPError):
        error = error.__cause__
    if error is not None and error.response is None:  # before 1.0, the wrapper is of that class too
        return _hub_response(error.__cause__)
    return None if error is None else error.response


def _hub_status(error: Exception) -> int:
    return getattr(_hub_response(error), "status_code", 0)


def _hub_words(error: Exception) -> str:
    response = _hub_response(error)
    return str(response.headers.get("X-Error-Message") or responses.get(response.status_code, "an error"))


def _gist(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown."
    # The validation errors of transformers 5 end their first line with a colon, and give the reason on the next.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2]) if first_line(error).endswith(":") else first_line(error)


def _check_load_report(report: dict[str, Any], origin: str) -> None:
    """transformers fills what is missing or misshapen with random values."""
    misshapen = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    for names, fault in ((misshapen, "has the wrong shape for"), (report["missing_keys"], "lacks")):
        if names:
            raise InputError(f"{origin} {fault} {len(names)} of the weights that its config calls for: {min(names)}.")
    warn_of_unused(report["unexpected_keys"], origin)


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers' own report advises training the weights that it made up."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
