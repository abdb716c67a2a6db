"""Everything about a model that can be known without its weights, and the way to those."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PretrainedConfig

from optimum_gen import registry
from optimum_gen.checkpoint import INDEX_SUFFIX, WEIGHT_FILES, Checkpoint, shard_names
from optimum_gen.config_fields import IS_TRANSFORMERS_4, Config
from optimum_gen.errors import InputError, first_line

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Source:
    """A model's config, family and tokenizer. Prompts can be checked against it before any weight is fetched."""

    def __init__(
        self,
        config: Config,
        generation_config: Any,
        tokenizer: Any,
        open_checkpoint: Callable[[], Checkpoint],
        load_plain_model: Callable[[], Any],
    ) -> None:
        if getattr(config, "quantization_config", None):
            raise InputError("This checkpoint is quantized, which is not supported. Use the original checkpoint.")
        self.config, self.generation_config, self.tokenizer = config, generation_config, tokenizer
        self.open_checkpoint, self.load_plain_model = open_checkpoint, load_plain_model
        self.family = registry.find_family(config.model_type)
        self.architecture = self.family.architecture(config)

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any) -> "Source":
        if not hasattr(model, "config") or not hasattr(model, "state_dict"):
            raise InputError("Generator takes a loaded transformers model. For a name, use Generator.from_pretrained.")
        generation_config = getattr(model, "generation_config", None) or GenerationConfig()
        return cls(
            model.config,
            generation_config,
            tokenizer,
            lambda: Checkpoint(model.state_dict(), "the model"),
            lambda: model,
        )

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        model_revision: str = "main",
        token: str | None = None,
        trust_remote_code: bool = False,
        trust_remote_code_tokenizer: bool = False,
    ) -> "Source":
        files = _Files(name, model_revision, token)
        config_file = files.find("config.json")
        if config_file is None:
            raise InputError(f"{name} has no config.json, so it is not a transformers model.")
        with files.explaining("config.json"):
            model_type = PretrainedConfig.get_config_dict(str(config_file.parent))[0].get("model_type")
            registry.find_family(model_type)
            # A registered family wins over the repository's own code.
            config = AutoConfig.from_pretrained(config_file.parent, trust_remote_code=False)
        with files.explaining("generation_config.json"):
            stored = files.find("generation_config.json")
            generation_config = (
                GenerationConfig.from_pretrained(stored.parent)
                if stored
                else GenerationConfig.from_model_config(config)
            )
        tokenizer = None
        # Without its files, transformers 5 would make up an empty tokenizer.
        if any(files.find(file) for file in TOKENIZER_FILES):
            with files.explaining("the tokenizer"):
                trusted = trust_remote_code or trust_remote_code_tokenizer
                tokenizer = AutoTokenizer.from_pretrained(
                    name, revision=model_revision, token=token, trust_remote_code=trusted
                )
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise InputError(f"The tokenizer of {name} has no vocabulary: its files are incomplete.")
        return cls(config, generation_config, tokenizer, files.open_checkpoint, files.load_plain_model)


class _Files:
    """The files of a local folder or a Hub repository."""

    def __init__(self, name: str, revision: str, token: str | None) -> None:
        self.name, self.revision, self.token = name, revision, token
        self.folder = Path(name) if name and Path(name).is_dir() else None
        self._has_fetched = False

    def find(self, file: str) -> Path | None:
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        with self.explaining(file):
            try:
                path = huggingface_hub.hf_hub_download(self.name, file, revision=self.revision, token=self.token)
            except hub_errors.LocalEntryNotFoundError:
                if not self._has_fetched:
                    raise
                return None  # offline, with the model in the cache: an optional file may never have existed
            except hub_errors.EntryNotFoundError:
                return None
        self._has_fetched = True
        return Path(path)

    def open_checkpoint(self) -> Checkpoint:
        for name in WEIGHT_FILES:
            if whole := self.find(name):
                return Checkpoint.from_folder(whole.parent)
            if index := self.find(name + INDEX_SUFFIX):
                for shard in shard_names(index):
                    self.find(shard)
                return Checkpoint.from_folder(index.parent)
        raise InputError(
            f"{self.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or sharded. "
            "If its download was cut short, run it again."
        )

    def load_plain_model(self) -> Any:
        """The reference: transformers' own model, in float32 on the CPU."""
        dtype = {"torch_dtype" if IS_TRANSFORMERS_4 else "dtype": "float32"}
        return AutoModelForCausalLM.from_pretrained(
            self.name, revision=self.revision, token=self.token, attn_implementation="eager", **dtype
        )

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except hub_errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Accept its terms on the Hub, then pass --token or set HF_TOKEN."
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise InputError(f"{self.name} has no revision {self.revision!r}.") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise InputError(
                f"{self.name!r} is neither a local folder nor a model on the Hub. A private model needs --token."
            ) from error
        except hub_errors.LocalEntryNotFoundError as error:
            raise InputError(
                f"{self.name!r} is not a local folder, is not in the cache, and could not be fetched from the Hub. "
                "Check the name, the network and, for a private or gated model, --token."
            ) from error
        except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
            cause = first_line(error).replace(self.token, "***") if self.token else first_line(error)
            raise InputError(f"Cannot read {what} of {self.name}: {cause}") from error
