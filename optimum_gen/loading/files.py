"""Reads a model's files, and says what is wrong with them."""

import functools
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from optimum_gen.errors import InputError, require_integer
from optimum_gen.loading import adapters, dequantized, tekken, wrappers
from optimum_gen.loading.checkpoint import Checkpoint, is_inside_folder, read_json, shard_names
from optimum_gen.loading.config_checks import check_numbers, check_rope, plain_architecture, require_causal
from optimum_gen.loading.formats import modelopt, stored_format
from optimum_gen.loading.generation_config import check_forms, settings_in_config
from optimum_gen.loading.leftovers import COMPUTED, check_leftovers
from optimum_gen.loading.matching import require_unquantized
from optimum_gen.loading.repository import Repository
from optimum_gen.loading.skeleton import meta_model
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4, Config, restate_rope
from optimum_gen.model.family import Architecture, Family, Module, require

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # by preference; each may be sharded, with an index
INDEX_SUFFIX = ".index.json"
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older quantized checkpoints
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
TOKENIZER_CONFIG = "tokenizer_config.json"
# All that transformers may read beside a tokenizer.json.
TOKENIZER_PATTERNS = (
    *("config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*", "*vocab*", "merges.txt", "*.model", "*.codes"),
)
MODEL_CODE = {"AutoConfig", "AutoModelForCausalLM"}  # the entries of auto_map that decide which model is built


def find_architecture(config: Config, runs_own_code: bool = False) -> tuple[Family | None, Architecture]:
    """A model that runs its repository's code has no family, since that code may compute anything."""
    stored_format(config)  # refuses a quantization_config that has no reader
    if runs_own_code or config.model_type not in registry.model_types():
        require_causal(config)
        return None, plain_architecture(config.get_text_config())
    require(config, is_causal=True)
    family = registry.find_family(config.model_type)
    varied = {name for fields in (config.to_dict().get("per_layer_config") or {}).values() for name in fields}
    if others := sorted(varied - set(family.per_layer_fields)):
        raise InputError(
            f"This {config.model_type} config sets per_layer_config for {others[0]}, which is not implemented."
        )
    architecture = family.architecture(config)
    if architecture.heads % architecture.kv_heads:
        raise InputError(
            f"The config has {architecture.heads} attention heads, "
            f"which do not divide among its {architecture.kv_heads} key/value heads."
        )
    for window in {kind.window for kind in architecture.layers} - {None}:
        require_integer(f"The attention window or chunk size of this {config.model_type} config", window, least=1)
    return family, architecture


class ModelFiles(Repository):
    stored_fields: Mapping[str, Any] = {}  # of config.json, once it has been read
    runs_own_code = False  # known once config.json has been read
    wrapper_config: Config | None = None  # of a multimodal model, whose text model the other methods read

    def read_config(self) -> Config:
        path = self.find("config.json")
        if path is None and self.holds_adapter:
            raise self._only_an_adapter()
        if path is None:
            self._refuse_gguf()
            raise InputError(f"{self.name} has no {self._within('config.json')}. Is the model in another --subfolder?")
        self.stored_fields = fields = read_json(path)
        own_fields = wrappers.text_fields(fields) or fields
        model_type = own_fields.get("model_type", fields.get("model_type"))
        if self.trust_remote_code and self.probe("custom_generate/generate.py"):
            raise InputError(
                f"{self.name} picks its tokens in custom_generate/generate.py, which cannot run here. To pick them as "
                "usual, leave out --trust_remote_code, or run a copy of the model without that folder."
            )
        with self.explaining("config.json"):
            self.runs_own_code = self.trust_remote_code and not MODEL_CODE.isdisjoint(fields.get("auto_map") or ())
            model_type = registry.family_type(model_type)
            if model_type in registry.model_types() and self.runs_own_code:
                logger.warning(
                    "%s runs its own code, as --trust_remote_code asks, and so as a model without a family. For the %s "
                    "family's speed, several ranks and FP8, leave that flag out; --trust_remote_code_tokenizer "
                    "covers a tokenizer.",
                    self.name,
                    model_type,
                )
            elif model_type in registry.model_types():
                self.trust_remote_code = False
                check_numbers(own_fields, path)
            elif not (self.trust_remote_code and fields.get("auto_map")) and model_type not in CONFIG_MAPPING:
                registry.require_recent_transformers(model_type)
                raise InputError(self._why_unknown(model_type, has_code=bool(fields.get("auto_map"))))
            config = self.build_config()
            check_rope(fields, config, path)
            family, _ = find_architecture(config, self.runs_own_code)
            if family is None:
                restate_rope(config.get_text_config())
        if family is not None:
            self.skeleton(config)  # whatever else is wrong with the config shows now, before weights are fetched
        elif (form := stored_format(config)) is not None:
            dequantized.refuse_quantized_experts(form, self.skeleton(config), self.name)
        return config

    def read_generation_config(self, config: Config) -> Any:
        path = self.find_optional("generation_config.json")
        with self.explaining("config.json" if path is None else path.name):
            fields = settings_in_config(self.stored_fields) if path is None else read_json(path)
            check_forms(fields)
            if path is None:  # transformers 5 has dropped the settings from `config`
                generation_config = GenerationConfig.from_model_config(config)
                vars(generation_config).update(fields)
            else:
                generation_config = GenerationConfig.from_dict(fields)
        return generation_config

    @functools.cached_property
    def holds_adapter(self) -> bool:
        return self.probe(adapters.CONFIG_FILE) is not None

    @property
    def holds_vocabulary(self) -> bool:
        if any(map(self.find, (*VOCABULARY_FILES, tekken.FILE))):
            return True
        self.find_optional(TOKENIZER_CONFIG)  # which refuses if the files may only be missing from the cache
        return False

    def read_tokenizer(self, trust_remote_code: bool) -> Any:
        # Without its files, transformers 5 would make up an empty tokenizer.
        if not self.holds_vocabulary and not self.find(TOKENIZER_CONFIG):
            return None
        with self.explaining("the tokenizer"):
            if not any(map(self.find, VOCABULARY_FILES)) and (path := self.find(tekken.FILE)):
                tokenizer = tekken.read_tokenizer(path, self.read_chat_template())
            else:
                tokenizer = self._auto_tokenizer(trust_remote_code)
                self.keep_listing(TOKENIZER_CONFIG)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"The tokenizer of {self.name} has no vocabulary: its files are incomplete.")
        if not tokenizer.chat_template:
            tokenizer.chat_template = self.read_chat_template()
        return tokenizer

    def _auto_tokenizer(self, trust_remote_code: bool) -> Any:
        keywords = {"trust_remote_code": trust_remote_code, **self._hub_keywords()}
        if self._snapshot is not None:  # then transformers does not ask the Hub whether a cached file has changed
            keywords["revision"] = self._snapshot.name
        try:
            if not trust_remote_code and self._has_cached_tokenizer():
                keywords["local_files_only"] = True
            return AutoTokenizer.from_pretrained(self.name, **keywords)
        except ValueError as error:
            if trust_remote_code or "trust_remote_code" not in str(error):
                raise
            raise InputError(
                f"The tokenizer of {self.name} is custom code from its own repository. Read that code, then pass "
                "--trust_remote_code_tokenizer, which trusts none of the model's."
            ) from error

    def _has_cached_tokenizer(self) -> bool:
        """Whether transformers would read the same tokenizer without the Hub, which saves it several requests."""
        if not self.has_cached(TOKENIZER_PATTERNS) or self.find("tokenizer.json") is None:
            return False
        # It applies this setting by the tags that the Hub has for the model.
        path = self.find(TOKENIZER_CONFIG)
        return path is not None and "fix_mistral_regex" not in read_json(path)

    def read_chat_template(self) -> str | dict[str, str] | None:
        """Without loading a tokenizer: an adapter may hold only a template, and a processor keeps its own."""
        with self.explaining("the chat template"):
            if path := self.probe("chat_template.jinja"):
                return path.read_text(encoding="utf-8")
            for path in filter(
                None, map(self.probe, (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json"))
            ):
                template = read_json(path).get("chat_template")
                if isinstance(template, list):
                    return {each["name"]: each["template"] for each in template}
                if template:
                    return template
        return None

    def read_image_settings(self) -> dict[str, Any]:
        """Those of the image processor. transformers 5 saves them inside the whole processor's."""
        if (path := self.probe("processor_config.json")) and (settings := read_json(path).get("image_processor")):
            return dict(settings)
        if path := self.probe("preprocessor_config.json"):
            return read_json(path)
        raise InputError("its files include no preprocessor_config.json.")

    def skeleton(self, config: Config) -> Module:
        with self.explaining("the model that config.json describes"):
            return meta_model(config, self.trust_remote_code)

    def open_checkpoint(self) -> Checkpoint:
        checkpoint, wrapper = self.open_whole_checkpoint(), self.wrapper_config
        if wrapper is None:
            return checkpoint
        if wrapper.model_type == wrappers.RELEASED_TRANSPOSED and stored_format(wrapper) is None:
            checkpoint = wrappers.with_upright_experts(checkpoint, wrapper.text_config)
        return wrappers.text_tensors(checkpoint)

    def open_whole_checkpoint(self) -> Checkpoint:
        base = self._older_settings.get("model_file_base_name")
        files = [*WEIGHT_FILES, *([f"{base}.safetensors", f"{base}.bin"] if is_inside_folder(base) else [])]
        names = [name + suffix for name in files for suffix in ("", INDEX_SUFFIX)]
        if (named := self.stored_fields.get("transformers_weights")) is not None:
            if not is_inside_folder(named):
                raise InputError(f"transformers_weights in config.json must name a file of the model; got {named!r}.")
            names = [named]
        for name in names:
            if path := self.find(name):
                parts = shard_names(path) if name.endswith(INDEX_SUFFIX) else [name]
                return Checkpoint.from_files(self.find_all(parts), path.parent)
        if self.holds_adapter:
            raise self._only_an_adapter()
        self._refuse_gguf()
        raise self.lacking(f"the weights ({named or ' or '.join(WEIGHT_FILES)}, whole or sharded)")

    def load_model(self, dtype: torch.dtype, device: torch.device) -> Module:
        checkpoint = self.open_checkpoint()  # which fetches the files, and refuses damaged or unsafe ones
        with self.explaining("the model"), ExitStack() as afterwards:
            afterwards.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()  # its own report advises training the weights that it made up
            config = self.build_config()  # anew, since optimum-habana may have replaced its class
            restate_rope(config.get_text_config())
            loader, form = AutoModelForCausalLM, stored_format(config)
            if form is None:
                _refuse_codes(checkpoint)
            name: str | None = self.name
            keywords = {"config": config, "trust_remote_code": self.trust_remote_code, **self._hub_keywords()}
            # Given the name, transformers would apply an adapter wherever peft is installed, and load a whole wrapper.
            if self.holds_adapter or self.wrapper_config is not None or form:
                tensors = self._plain_tensors(checkpoint, config, dtype)
                for each in (config, config.get_text_config()):
                    each.__dict__.pop("quantization_config", None)
                skeleton = self.skeleton(config)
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
        check_leftovers(report["unexpected_keys"], checkpoint, model)
        vars(model).pop("generate", None)  # the repository's custom_generate
        if form is not None:
            dequantized.complete(model, checkpoint, form, tensors)
        return model.eval().to(device)

    def _plain_tensors(self, checkpoint: Checkpoint, config: Config, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        form, (family, _) = stored_format(config), find_architecture(config, self.runs_own_code)
        if form is None:
            return {name: checkpoint.tensor(name) for name in checkpoint.names()}
        if family is None:
            return dequantized.of_any_model(checkpoint, form, self.skeleton(config), dtype)
        return dequantized.of_family(checkpoint, form, config, family, dtype)

    @functools.cached_property
    def _older_settings(self) -> dict[str, Any]:
        """The fields of a quantization_config that lie in a file of their own."""
        stated = self.stored_fields.get("quantization_config")
        for file, method in SETTINGS_FILES.items():
            may_be = stated is None or (isinstance(stated, dict) and stated.get("quant_method") == method)
            if may_be and (path := self.probe(file)) and (fields := read_json(path)).keys() & {"bits", "w_bit"}:
                return {"quant_method": method} | fields | (stated or {})
        stated = stated or (wrappers.text_fields(self.stored_fields) or {}).get("quantization_config") or {}
        may_be = isinstance(stated, dict) and stated.get("quant_method", "modelopt") == "modelopt"
        if may_be and (path := self.probe(modelopt.SETTINGS_FILE)):
            return modelopt.settings_in_file(read_json(path)) | stated
        return {}

    def build_config(self) -> Config:
        stated_type = self.stored_fields.get("model_type")
        if self.trust_remote_code:
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=True, **self._hub_keywords())
        elif (model_type := registry.family_type(stated_type)) != stated_type:
            config_class = CONFIG_MAPPING[model_type]
            fields, _ = config_class.get_config_dict(self.find("config.json"))
            config = config_class.from_dict(fields | {"model_type": model_type})
        else:
            config = AutoConfig.from_pretrained(self.find("config.json"), trust_remote_code=False)
        if self._older_settings:
            config.quantization_config = self._older_settings
        if self.runs_own_code or not wrappers.is_wrapper(config):
            return config
        self.wrapper_config = config
        return wrappers.text_config(config, self.stored_fields)

    def _only_an_adapter(self) -> InputError:
        return InputError(f"{self.name} is an adapter. Name its base model, and give the adapter to --peft_model.")

    def _why_unknown(self, model_type: object, has_code: bool) -> str:
        if has_code:
            return f"{self.name} runs code from its own repository. Read that code, then pass --trust_remote_code."
        if model_type is None:
            return f"config.json of {self.name} names no model_type."
        return f"Model type {model_type!r} is unknown to transformers {transformers.__version__}. Try a newer release."


def _refuse_codes(checkpoint: Checkpoint) -> None:
    """transformers would cast them to the model's dtype. Integers under other names are tables or masks."""
    for name in checkpoint.names():
        if (name.endswith("weight") or checkpoint.stored(name).is_floating_point()) and not COMPUTED.search(name):
            require_unquantized(checkpoint, name)


def _check_load_report(report: dict[str, Any], origin: str) -> None:
    """transformers fills what is missing or misshapen with random values."""
    misshapen = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    for names, fault in ((misshapen, "has the wrong shape for"), (report["missing_keys"], "lacks")):
        if names:
            raise InputError(f"{origin} {fault} {len(names)} of the weights that its config calls for: {min(names)}.")
