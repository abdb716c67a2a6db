"""Everything about a model that can be known without its weights, and the way to those."""

import copy
import inspect
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.dynamic_module_utils import get_relative_import_files

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError, require_integer
from optimum_gen.loading import adapters, unmerged, wrappers
from optimum_gen.loading.adapter_tokenizer import AdapterTokenizer
from optimum_gen.loading.checkpoint import Checkpoint, read_json
from optimum_gen.loading.files import ModelFiles, find_architecture
from optimum_gen.loading.formats import stored_format
from optimum_gen.loading.generation_config import check_forms, disputed_settings
from optimum_gen.loading.skeleton import is_tied, stored_apart, untie, untied
from optimum_gen.loading.vision import UnusableWeightsError, Vision, VisionEncoder, find_vision
from optimum_gen.model.config_fields import Config, named_dtype
from optimum_gen.model.family import Architecture, Family, Module
from optimum_gen.options import Options

logger = logging.getLogger(__name__)

NO_IMAGES = "This model takes no images:"


class Source:
    """A model's config, family and tokenizer. Prompts can be checked against it before any weight is fetched.

    `family` is None for a model that only transformers, or its repository's own code, can run.
    """

    def __init__(self, config: Config, generation_config: Any, tokenizer: Any, weights: "ModelFiles | _Loaded") -> None:
        self.model_type: str = config.model_type
        self.family, self.architecture = self._find_architecture(config, weights.runs_own_code)
        self.config = config if self.family else config.get_text_config()
        self.stored_format = stored_format(config)
        self.generation_config, self.tokenizer = generation_config, tokenizer
        self.has_remote_code = weights.runs_own_code or _is_remote_code(config)
        self._whole_config, self._weights = config, weights
        self.adapter: adapters.Adapter | None = None  # merged into the weights
        self.adapters: dict[str, adapters.Adapter] = {}  # kept apart, for requests to choose by name
        self.vision: Vision | None = None  # settled by `add_vision`
        self.image_refusal = f"{NO_IMAGES} it has no vision encoder that is implemented here."
        self._adapts_vision = False
        self.wrapper_type: str | None = None  # the model type of the multimodal model that this is the text model of
        require_integer("The config's vocab_size", getattr(self.config, "vocab_size", None), least=1)
        self._keeps_tokenizer = False  # whether the caller chose it
        self._trusts_tokenizers = False
        self._stored_names = self.family.stored_names if self.family else lambda name: [name]
        check_forms(vars(generation_config))
        check_forms({"eos_token_id": getattr(self.config, "eos_token_id", None)}, "config")
        self.disputed_settings: dict[str, Any] = {}  # on which the config and the generation config disagree

    def _find_architecture(self, config: Config, runs_own_code: bool) -> tuple[Family | None, Architecture]:
        return find_architecture(config, runs_own_code)

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any) -> "Source":
        if not hasattr(model, "config") or not hasattr(model, "state_dict"):
            raise InputError("Generator takes a loaded transformers model. For a name, use Generator.from_pretrained.")
        if hasattr(model, "peft_config") and any(".lora_" in name for name in model.state_dict()):
            raise InputError("This model holds an adapter. Call its merge_and_unload() first, or use peft_model.")
        generation_config = getattr(model, "generation_config", None) or GenerationConfig()
        disputed = disputed_settings(model.config.to_dict(), generation_config)
        wrapper_type = None
        if _has_own_code(model):
            logger.warning(
                "This model has forward hooks or code of its own, so it runs as a model without a family. "
                "A family takes only transformers' own class, without hooks."
            )
        elif wrappers.is_wrapper(model.config):
            wrapper_type, model = model.config.model_type, wrappers.text_model(model)
        source = cls(model.config, generation_config, _given_tokenizer(tokenizer), _Loaded(model))
        source._keeps_tokenizer = tokenizer is not None
        source.disputed_settings, source.wrapper_type = disputed, wrapper_type
        return source

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        model_revision: str = "main",
        token: str | None = None,
        trust_remote_code: bool = False,
        trust_remote_code_tokenizer: bool = False,
        tokenizer: Any = None,
        subfolder: str = "",
        peft_model: str | None = None,
    ) -> "Source":
        files = ModelFiles(name, model_revision, token, trust_remote_code, subfolder)
        return cls.from_files(files, tokenizer, trust_remote_code_tokenizer, peft_model)

    @classmethod
    def from_files(cls, files: ModelFiles, given: Any, trusts_tokenizer: bool, peft_model: str | None) -> "Source":
        """`given` is a tokenizer, or its name, to use in place of the model's own."""
        name, trusts = files.name, files.trust_remote_code or trusts_tokenizer
        config = files.read_config()
        tokenizer = choose_tokenizer(files, given, trusts)
        source = cls(config, files.read_generation_config(config), tokenizer, files)
        source.disputed_settings = disputed_settings(files.stored_fields, source.generation_config)
        source._keeps_tokenizer, source._trusts_tokenizers = given is not None, trusts
        source.wrapper_type = files.wrapper_config.model_type if files.wrapper_config else None
        if peft_model is None and files.holds_adapter:
            folder = Path(name, files.subfolder) if Path(name).is_dir() else name
            raise InputError(
                f"{name} holds both weights and an adapter, and the weights may have it merged in already. "
                f"Pass --peft_model {folder} to apply it, or --peft_model '' to run the weights as they are."
            )
        if peft_model:
            source.add_adapter(peft_model)
        return source

    def stored_dtype(self) -> str:
        """What dtype="auto" means: the dtype that the config names, or else that of the first weight."""
        named: object = named_dtype(self._whole_config)
        if named is None or isinstance(self._weights, _Loaded):  # a cast leaves the config as it was
            checkpoint = self._weights.open_checkpoint()
            tensors = map(checkpoint.tensor, checkpoint.names())
            named = next(
                (each.dtype for each in tensors if each.is_floating_point() and each.itemsize > 1), torch.float32
            )
        return str(named).removeprefix("torch.")

    def config_fields(self) -> dict[str, Any]:
        """For a copy's config.json. As stored where that will do, since transformers 4 misreads some that 5 writes."""
        stored = self._weights.stored_fields if isinstance(self._weights, ModelFiles) else {}
        fields = dict(stored) if stored.get("model_type") == self.model_type else self.config.to_diff_dict()
        if not getattr(self.config, "tie_word_embeddings", False):  # an adapter or a stored head may have untied them
            fields["tie_word_embeddings"] = False
        fields["architectures"] = [type(self._weights.skeleton(self._whole_config)).__name__]
        return {name: value for name, value in fields.items() if name not in ("auto_map", "transformers_weights")}

    def add_adapter(self, name: str) -> None:
        """Check a LoRA adapter against the config. Weights that are read afterwards have it merged in, if plain."""
        files = self._adapter_files(str(name))
        self.adapter = self._read_adapter(name, files)
        if self.family is not None and self.stored_format is not None:
            unmerged.check_over_quantized(self.adapter, self.config, self.family, self.architecture)
        if self.adapter.unties or not is_tied(self._weights.skeleton(self._whole_config)):
            self.config = untied(self.config)
        self.tokenizer = self._adapter_tokenizer(files).for_merging(self.tokenizer)

    @property
    def adapter_over_quantized(self) -> adapters.Adapter | None:
        """`adapter`, if a family runs its LoRAs beside quantized weights, which a merge would round again."""
        return self.adapter if self.family is not None and self.stored_format is not None else None

    @property
    def held_adapters(self) -> list[adapters.Adapter]:
        """Those that take memory of their own."""
        return [*self.adapters.values(), *filter(None, [self.adapter_over_quantized])]

    def add_unmerged(self, options: Options) -> None:
        """Read and check `options.adapters`. They apply on top of a merged one."""
        if not options.adapters:
            return
        if self.family is None:
            raise InputError(
                f"Adapters in one batch need a built-in family, and {self.model_type!r} has none. "
                "Use --peft_model, which merges one adapter into the weights."
            )
        for name, folder in options.adapters.items():
            files = self._adapter_files(folder)
            self.adapters[name] = self._read_adapter(folder, files)
            self._adapter_tokenizer(files).check_shared(self.tokenizer, options.chat_template is not None)
        unmerged.check_servable(self.adapters.values(), self.config, self.family, self.architecture, options)

    def add_vision(self, options: Options) -> None:
        """Find how the model reads images, or else why it cannot. Call it once the adapters are known."""
        try:
            if not isinstance(self._weights, ModelFiles):
                raise InputError("they need a model with a vision encoder, loaded by Generator.from_pretrained.")
            if self._adapts_vision:
                raise InputError("an adapter changes its vision encoder. Merge that with peft, and save the model.")
            vision = find_vision(self._weights, options)
            if vision.family.rotary_axes and self.architecture.depends_on_length:
                raise InputError("its RoPE scaling depends on the length, which is not implemented for M-RoPE.")
            self.vision = vision
        except InputError as error:
            self.image_refusal = f"{NO_IMAGES} {error}"

    def load_vision(self, device: Device) -> VisionEncoder | str:
        """The vision encoder, or else what images are refused with. The text model runs either way."""
        if self.vision is None or not isinstance(self._weights, ModelFiles):
            return self.image_refusal
        try:
            with device.explaining_memory("loading the vision encoder", "Use --skip_vision, or --bf16."):
                return self.vision.load(self._weights.open_whole_checkpoint(), device)
        except UnusableWeightsError as error:
            logger.warning("%s %s", NO_IMAGES, error)
            return f"{NO_IMAGES} {error}"

    def _adapter_files(self, name: str) -> ModelFiles:
        """An adapter beside the model's weights comes from the same revision and subfolder as they do."""
        own = self._weights
        if isinstance(own, ModelFiles) and own.name == name and own.holds_adapter:
            return own
        return ModelFiles(name, token=own.token)

    def _read_adapter(self, name: str, files: ModelFiles) -> adapters.Adapter:
        settings_file = files.find(adapters.CONFIG_FILE)
        if settings_file is None:
            raise InputError(f"{name} has no {adapters.CONFIG_FILE}, so it is not a PEFT adapter.")
        settings = read_json(settings_file)
        adapters.check_settings(settings, name)
        weights_file = next(filter(None, map(files.find, adapters.WEIGHT_FILES)), None)
        if weights_file is None:
            raise files.lacking(" or ".join(adapters.WEIGHT_FILES))
        skeleton = self._weights.skeleton(self._whole_config)
        tensors = Checkpoint.from_files([weights_file], weights_file)
        if self.family is not None:  # one that was trained on a wrapper may adapt its vision tower too
            self._adapts_vision |= any(map(wrappers.OTHER_PART.match, tensors.names()))
            tensors = wrappers.text_tensors(tensors, rename=str)
        return adapters.Adapter(name, settings, tensors, skeleton)

    def _adapter_tokenizer(self, files: ModelFiles) -> AdapterTokenizer:
        return AdapterTokenizer(files, self._trusts_tokenizers, is_overruled=self._keeps_tokenizer)

    def code_files(self) -> list[Path]:
        """The repository's own Python files that define the model, if it runs any."""
        if not self.has_remote_code:
            return []
        parts = (self._whole_config, self._weights.skeleton(self._whole_config))
        files = [inspect.getfile(type(part)) for part in parts if _is_remote_code(part)]
        return [Path(each) for file in files for each in (file, *get_relative_import_files(file))]

    def stored_checkpoint(self) -> Checkpoint:
        """The model's own tensors, without the adapter."""
        return self._weights.open_checkpoint()

    def open_checkpoint(self) -> Checkpoint:
        """The weights that a family loads. Read `config` afterwards, since they may untie its head."""
        checkpoint = self.stored_checkpoint()
        skeleton = self._weights.skeleton
        if stored_apart(skeleton(self._whole_config), checkpoint, self._stored_names):
            self.config, self._whole_config = untied(self.config), untied(self._whole_config)
            self.adapter = self.adapter and self.adapter.refitted(skeleton(self._whole_config))
        if self.adapter_over_quantized is not None:
            unmerged.change_plain_tensors(self.adapter_over_quantized, checkpoint, self._stored_names)
        elif self.adapter is not None:
            self.adapter.change_checkpoint(checkpoint, self._stored_names)
        for adapter in self.adapters.values():
            unmerged.check_copies(adapter, checkpoint, self._stored_names)
        return checkpoint

    def release_weights(self) -> None:
        """Call once nothing more is to be loaded, so that deleting a caller's model frees its memory."""
        del self._weights
        self.adapter, self.adapters = None, {}  # they refer to its modules

    def load_plain_model(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Module:
        """transformers' own model. By default it is the reference: in float32, on the CPU."""
        model = self._weights.load_model(dtype, device or torch.device("cpu"))
        if isinstance(self._weights, ModelFiles):
            model.generation_config = copy.deepcopy(self.generation_config)
            if not self.stored_format and (stored := stored_apart(model, self.stored_checkpoint(), self._stored_names)):
                untie(model, *stored)  # which transformers 4 does not do
        if self.adapter is not None:
            self.adapter.refitted(model).merge_into(model)
        return model


def choose_tokenizer(files: ModelFiles, given: Any, trusts_code: bool) -> Any:
    """The tokenizer that the caller has given or named, or else the model's own."""
    if given is None:
        return files.read_tokenizer(trusts_code)
    return _given_tokenizer(given, files.revision if given == files.name else "main", files.token, trusts_code)


def _given_tokenizer(given: Any, revision: str = "main", token: str | None = None, trusts_code: bool = False) -> Any:
    if not isinstance(given, str | os.PathLike):
        if given is not None and not (callable(given) and hasattr(given, "decode")):
            raise InputError(f"tokenizer must be a name, a folder or a transformers tokenizer; got {given!r:.60}.")
        return given
    tokenizer = ModelFiles(os.fspath(given), revision, token).read_tokenizer(trusts_code)
    if tokenizer is None:
        raise InputError(f"{given} holds no tokenizer.")
    return tokenizer


def _is_remote_code(instance: object) -> bool:
    return type(instance).__module__.startswith("transformers_modules")


def _has_own_code(model: Module) -> bool:
    """Whether a loaded model may compute more than its config and weights say. Known hooks do not."""
    hooks = (hook for each in model.modules() for hook in (each._forward_pre_hooks | each._forward_hooks).values())
    origins = (getattr(hook, "__module__", None) or "" for hook in hooks)
    has_hooks = any(not origin.startswith(("transformers.", "optimum_gen.")) for origin in origins)
    return _is_remote_code(model) or has_hooks or _has_own_forward(model)


def _has_own_forward(model: Module) -> bool:
    """Whether the caller has overridden or patched the `forward` of any module. Quantizers bring their own layers."""
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    for module in model.modules():
        is_leaf = next(module.children(), None) is None
        package = (getattr(module.forward, "__module__", None) or "").partition(".")[0]
        if package not in ("torch", "transformers", "optimum", "optimum_gen") and not (is_quantized and is_leaf):
            return True
    return False


class _Loaded:
    """The weights of the caller's own model. They are copied, so that neither side sees the other's changes."""

    token = None

    def __init__(self, model: Module) -> None:
        self._model, self.runs_own_code = model, _has_own_code(model)

    def skeleton(self, config: Config) -> Module:
        return self._model

    def open_checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint(self._model.state_dict(), "the model")
        checkpoint.is_borrowed = True
        return checkpoint

    def load_model(self, dtype: torch.dtype, device: torch.device) -> Module:
        if any(parameter.is_meta for parameter in self._model.parameters()):
            raise InputError("The model holds no data for some of its weights: they are on the meta device.")
        model = copy.deepcopy(self._model).eval()
        if model.device.type != device.type:
            model.to(device)
        if model.dtype != dtype:
            for parameter in model.parameters():  # buffers, such as rotary frequencies, keep their precision
                parameter.data = parameter.data.to(dtype)
        return model
