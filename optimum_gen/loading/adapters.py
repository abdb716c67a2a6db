"""A LoRA adapter in PEFT's format. Merged, one weight at a time, it gives the model that was trained."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from optimum_gen.errors import InputError
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.parameter_lora import EXPERT_LAYERS, NESTING, Factors, by_expert, targeted
from optimum_gen.loading.skeleton import is_tied
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from optimum_gen.model.family import Module

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Settings with which an adapter is more than a sum onto the stored weights.
NOT_MERGED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# Settings that the merge follows, or that the adapter's tensors reflect.
MERGED = (
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying", "init_lora_weights", "target_parameters"),
)
# Settings that only steer or describe the training. The last three are written by ms-swift.
NO_EFFECT = (
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
)
# The other initializations, such as PiSSA, rewrite the base model's weights before training.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
LORA_TENSOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
TRAINING_ONLY = re.compile(r"\.(original_module\.|lora_velora_embed)")
# Versions of transformers nest the same layers in different wrappers, most of all in multimodal models.
WRAPPERS = re.compile(r"(?<![^.])(model|language_model|vision_model)\.")


class Lora(NamedTuple):
    down: Tensor  # A, [rank, inputs]
    up: Tensor  # B, [outputs, rank]
    scale: float


@dataclass
class Change:
    """What the adapter does to one parameter."""

    shape: tuple[int, ...]
    tied_to: list[str] = field(default_factory=list)  # other names under which a checkpoint may keep it
    replacement: Tensor | None = None
    updates: list[Callable[[Tensor], object]] = field(default_factory=list)  # each works in place
    factors: Factors | None = None  # of a LoRA on the parameter itself, and not on its module

    def apply(self, stored: Tensor, expert: int | None = None) -> Tensor:
        """The changed parameter, or one expert's matrix of a stack."""
        start = stored if self.replacement is None else self.replacement
        merged = (start if expert is None else start[expert]).to("cpu", torch.float32, copy=True)
        if self.factors is not None:
            (self.factors if expert is None else self.factors.of_expert(expert)).add_to(merged)
        for update in self.updates:
            update(merged)
        return merged


def check_settings(settings: dict[str, Any], name: str) -> None:
    """Refuse what cannot be merged, before the adapter's weights are fetched."""
    if settings.get("peft_type") != "LORA":
        raise InputError(f"{name} is an adapter of type {settings.get('peft_type')}. Only LORA can be merged.")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"{name} was trained for the task {settings['task_type']}, not for CAUSAL_LM.")
    refused = [setting for setting in NOT_MERGED if settings.get(setting)]
    if settings.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
        refused.append(f"init_lora_weights={settings['init_lora_weights']!r}")
    if refused:
        raise InputError(f"{name} sets {refused[0]}, which is not supported. Merge it with peft, and run the result.")
    if targets := settings.get("target_parameters"):
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise InputError(f"target_parameters of {name} must be a list of names; got {targets!r:.60}.")
        if IS_TRANSFORMERS_4:
            raise InputError(f"{name} sets target_parameters, which needs transformers 5. Upgrade, or merge with peft.")
    if unknown := [key for key, value in settings.items() if value and key not in (*MERGED, *NO_EFFECT)]:
        raise InputError(
            f"{name} sets {unknown[0]}, which is unknown here and may change its answers. Merge it with the package "
            f"that trained it, or remove that setting from {CONFIG_FILE} if it only concerns training."
        )


class Adapter:
    """Checked against `skeleton`, transformers' model without weights."""

    def __init__(self, name: str, settings: dict[str, Any], tensors: Checkpoint, skeleton: Module) -> None:
        self.name, self.settings, self.tensors = name, settings, tensors
        self._was_tied = is_tied(skeleton)
        self._modules = dict(skeleton.named_modules())
        self._parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        self._prefix = skeleton.base_model_prefix
        self._paths: dict[str, list[str]] = defaultdict(list)
        for path in self._modules:
            self._paths[_unwrapped(path)].append(path)
        self.changes: dict[str, Change] = {}
        self.unties = False  # whether the output head and the embedding were one weight, and are two now
        self.loras: dict[str, Lora] = {}  # by their modules' paths

        loras, replaced = self._sort_tensors(tensors)
        self.whole = replaced  # the parameters that it stores whole
        for path, parts in loras.items():
            self._add_lora(path, parts)
        self._require_target_parameters()
        self._require_targets(set(map(self._path_here, loras)), replaced)
        for parameter, tensor in replaced.items():
            self._change(parameter.replace(".base_layer.", "."), tensor.shape).replacement = tensor
        self._settle_ties(replaced)

    def refitted(self, model: Module) -> "Adapter":
        """For `model`, whose weights may have shown that its head is not tied after all."""
        return self if is_tied(model) == self._was_tied else Adapter(self.name, self.settings, self.tensors, model)

    def change_checkpoint(self, base: Checkpoint, stored_names: Callable[[str], list[str]]) -> None:
        """Each weight is merged when it is read, so only one at a time is whole in memory."""
        for parameter, change in self.changes.items():
            if change.factors is not None and self._is_stored_by_expert(parameter, base, stored_names):
                self._change_experts(parameter, change.factors, base, stored_names)
            else:
                base.change(*self.find_stored(parameter, base, stored_names), change.apply)

    def _is_stored_by_expert(self, parameter: str, base: Checkpoint, stored_names: Callable[[str], list[str]]) -> bool:
        change, (path, _, stack) = self.changes[parameter], parameter.rpartition(".")
        if stack not in EXPERT_LAYERS or len(change.shape) != 3 or change.replacement is not None:
            return False
        is_transposed = getattr(self._modules[path], "is_transposed", False)
        return not is_transposed and self._find([parameter], base, stored_names) is None

    def _change_experts(
        self, parameter: str, factors: Factors, base: Checkpoint, stored_names: Callable[[str], list[str]]
    ) -> None:
        for names, own in by_expert(parameter, factors):
            stored, shape = self._find(names, base, stored_names), (len(own.left), own.right.shape[1])
            if stored is None or base.stored(stored).shape != shape:
                raise InputError(f"{self.name} changes {parameter}, and {base.origin} holds no {names[-1]} to fit it.")
            base.change(stored, stored, Change(shape, factors=own).apply)

    def _find(self, parameters: list[str], base: Checkpoint, stored_names: Callable[[str], list[str]]) -> str | None:
        names = [stored for name in parameters for stored in stored_names(name)]
        # transformers 5 has renamed the block of Mixtral's experts, and checkpoints keep the old name.
        return base.find(names + [name.replace(".mlp.", ".block_sparse_moe.") for name in names], self._prefix)

    def find_stored(
        self, parameter: str, base: Checkpoint, stored_names: Callable[[str], list[str]]
    ) -> tuple[str, str]:
        """A changed parameter's own name in `base`, and that of the tensor which holds it, perhaps through a tie."""
        change, own = self.changes[parameter], self._find([parameter], base, stored_names)
        stored = own or self._find(change.tied_to, base, stored_names)
        if stored is None or base.stored(stored).shape != change.shape:
            raise InputError(
                f"{self.name} changes {parameter} of shape {list(change.shape)}, which {base.origin} does not hold."
            )
        return own or parameter, stored

    @torch.no_grad()
    def merge_into(self, model: Module) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        merged: dict[int, nn.Parameter] = {}  # tied weights share their change
        for name, change in self.changes.items():
            if name not in parameters:
                raise InputError(f"{self.name} changes {name}, which this version of transformers stores otherwise.")
            old = parameters.pop(name)
            if id(change) not in merged:
                merged[id(change)] = nn.Parameter(change.apply(old).to(old), requires_grad=False)
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, merged[id(change)])
        if self.unties:
            model.config.tie_word_embeddings = False

    def _sort_tensors(self, tensors: Checkpoint) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
        """The LoRA parts of each module, and the parameters that are stored whole."""
        loras: dict[str, dict[str, Tensor]] = defaultdict(dict)
        replaced = {}
        for stored in tensors.names():
            name, tensor = stored.removeprefix("base_model.model."), tensors.tensor(stored)
            if not tensor.isfinite().all():
                raise InputError(f"{stored} in {self.name} holds NaN or infinity.")
            if match := LORA_TENSOR.fullmatch(name):
                loras[match[1]][match[2]] = tensor
            elif not TRAINING_ONLY.search(name):
                path, _, attribute = name.replace(".modules_to_save.", ".").rpartition(".")
                path, base_layer, _ = path.partition(".base_layer")
                replaced[f"{self._path_here(path)}{base_layer}.{attribute}"] = tensor
        if not loras:
            raise InputError(f"{self.name} holds no LoRA weights.")
        return loras, replaced

    def _add_lora(self, path: str, parts: dict[str, Tensor]) -> None:
        down, up, magnitude = parts.get("A"), parts.get("B"), parts.get("magnitude_vector")
        if down is None or up is None or down.dim() != 2 or up.shape[1:] != down.shape[:1] or not len(down):
            raise InputError(f"{self.name} is damaged: {path} needs lora_A and lora_B, as matrices of one rank.")
        if (None if magnitude is None else len(magnitude)) != (len(up) if self.settings.get("use_dora") else None):
            raise InputError(f"{self.name} is damaged: the magnitudes of {path} do not agree with use_dora.")
        owner = path.replace(NESTING, "")
        module = self._modules.get(self._path_here(owner))
        parameters = targeted(module, owner, self.settings.get("target_parameters") or [])
        if path.count(NESTING) < len(parameters):
            self._add_parameter_lora(owner, parameters[path.count(NESTING)], down, up)
            return
        scale = self._scale(path, len(down))
        path = self._path_here(path)  # alpha_pattern goes by the adapter's own names
        self.loras[path] = Lora(down, up, scale)
        # PEFT too goes by the module's class, whatever fan_in_fan_out says.
        transposed = isinstance(self._modules.get(path), Conv1D | nn.Embedding)

        def update(weight: Tensor) -> None:
            rows = weight.T if transposed else weight
            rows.addmm_(up.float(), down.float(), alpha=scale)
            if magnitude is not None:
                rows.mul_(magnitude[:, None] / rows.norm(dim=1, keepdim=True))

        shape = (len(up), down.shape[1])
        self._change(f"{path}.weight", shape[::-1] if transposed else shape).updates.append(update)
        if (bias := parts.get("B.bias")) is not None:
            self._change(f"{path}.bias", bias.shape).updates.append(lambda stored: stored.add_(bias, alpha=scale))

    def _add_parameter_lora(self, owner: str, attribute: str, down: Tensor, up: Tensor) -> None:
        path = self._path_here(owner)
        name = f"{path}.{attribute}"
        shape = tuple(self._parameters[name].shape)
        factors = Factors.fitted(down, up, shape, getattr(self._modules[path], "is_transposed", False))
        if factors is None:
            raise InputError(
                f"{self.name} was made for another model, or by a peft that lays out experts otherwise: its LoRA does "
                f"not fit {name} of shape {list(shape)}. Merge it with the peft that trained it, and run the result."
            )
        self._change(name, shape).factors = factors._replace(scale=self._scale(f"{owner}.{attribute}", factors.rank))

    def _require_target_parameters(self) -> None:
        targets = self.settings.get("target_parameters") or []
        for path, module in self._modules.items() if targets else ():
            for name in (f"{path}.{attribute}" for attribute in targeted(module, path, targets)):
                if name not in self.changes or self.changes[name].factors is None:
                    raise InputError(f"{self.name} is incomplete or was made for another model: it has no {name}.")

    def _scale(self, path: str, rank: int) -> float:
        return self._alpha(path) / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _alpha(self, path: str) -> float:
        try:
            patterns = self.settings.get("alpha_pattern") or {}
            matching = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", path))
            return float(next(matching, self.settings.get("lora_alpha", 8)))
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"lora_alpha or alpha_pattern of {self.name} is not valid: {error}") from error

    def _change(self, name: str, shape: tuple[int, ...]) -> Change:
        parameter = self._parameters.get(name)
        if parameter is None and not self._may_be_stored_apart(name):
            raise InputError(f"{self.name} was made for another model: this one has no {name}.")
        if parameter is not None and parameter.shape != shape:
            raise InputError(
                f"{self.name} was made for another model, or another vocabulary size: "
                f"it has {name} of shape {list(shape)}, and this model of {list(parameter.shape)}."
            )
        return self.changes.setdefault(name, Change(tuple(shape)))

    def _may_be_stored_apart(self, name: str) -> bool:
        """transformers 5 renames and stacks experts that checkpoints, and older adapters, name one by one."""
        layer = re.match(r".*?\.\d+\.", name)
        return layer is not None and any(
            parameter.dim() == 3 and "experts" in other and other.startswith(layer[0])
            for other, parameter in self._parameters.items()
        )

    def _require_targets(self, adapted: Iterable[str], replaced: dict[str, Tensor]) -> None:
        """An adapter for a shallower model of the same width would otherwise fit."""
        targets = self.settings.get("target_modules")
        if not isinstance(targets, list) or any(
            self.settings.get(limit) not in (None, []) for limit in ("layers_to_transform", "exclude_modules")
        ):
            return
        endings = tuple(f".{target}" for target in targets)
        for path, module in self._modules.items():
            is_target = f".{path}".endswith(endings) and isinstance(module, nn.Linear | Conv1D)
            if is_target and path not in adapted and f"{path}.weight" not in replaced:
                raise InputError(f"{self.name} is incomplete or was made for another model: it has nothing for {path}.")

    def _settle_ties(self, replaced: dict[str, Tensor]) -> None:
        """In training a LoRA acts only on its own module, so tied modules stay tied only if they change alike."""
        names_of = defaultdict(list)
        for name, parameter in self._parameters.items():
            names_of[id(parameter)].append(name)
        for names in names_of.values():
            if len(names) == 1 or not self.changes.keys() & names:
                continue
            changes = [self._change(name, self._parameters[name].shape) for name in names]
            still_tied = [change for name, change in zip(names, changes, strict=True) if name not in replaced]
            # peft saves the weight beneath a LoRA too, and the modules that were not saved whole share it.
            beneath = next((change.replacement for change in still_tied if change.replacement is not None), None)
            for change in still_tied:
                change.replacement = beneath
            for change in changes:
                change.tied_to = names
            if len(still_tied) == len(names) and self._have_one_lora(names):
                self.changes |= dict.fromkeys(names, changes[0])
            else:
                self.unties = True

    def _have_one_lora(self, names: list[str]) -> bool:
        """Whether an embedding and a head get the same update, as under ensure_weight_tying.

        It is then added once, as in training. peft 0.22's own merge adds it twice.
        """
        loras = [self.loras.get(name.removesuffix(".weight")) for name in names]
        first, second = loras[:2]
        if len(loras) > 2 or first is None or second is None or self.settings.get("use_dora"):
            return False
        is_transpose = torch.equal(first.down, second.up.T) and torch.equal(first.up, second.down.T)
        return is_transpose and first.scale == second.scale

    def _path_here(self, path: str) -> str:
        """The path of a module that the adapter names as another version of transformers did."""
        alike = self._paths.get(_unwrapped(path), [])
        return alike[0] if path not in self._modules and len(alike) == 1 else path


def _unwrapped(path: str) -> str:
    return WRAPPERS.sub("", path).replace("embed_out", "lm_head")  # GPT-NeoX's head in transformers 4
