"""Decides which modules of a loaded model are measured or quantized, and says what stays in high precision."""

import functools
import logging
import re
from collections import Counter
from types import SimpleNamespace
from typing import Any

from torch import nn

from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.fp8 import experts
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.measurements import Measurements
from optimum_gen.layers.attention import Matmul, ModuleFusedSDPA
from optimum_gen.layers.kv_cache import KVCache
from optimum_gen.layers.moe import MoeBlock

logger = logging.getLogger(__name__)

# How many inputs and outputs of each kind of module must have been measured.
NEEDS = {nn.Linear: (1, 0), Matmul: (2, 0), KVCache: (1, 0), ModuleFusedSDPA: (3, 2)}
ATTENTION_PARTS = ("matmul_qk", "matmul_av", "fused_scaled_dot_product_attention")  # a run has only some of them
UNMEASURED = "for lack of measurements (measure on this kind of device, with the same attention flags)"


def dense_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers that every token passes through, but for routers and others that stay unquantized."""
    blocks = [path for path, module in model.named_modules() if isinstance(module, MoeBlock)]
    routers = {f"{path}.{name}" for path in blocks for name in experts.ROUTERS}
    inside = tuple(f"{path}.experts." for path in blocks)
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and path not in routers and not path.startswith(inside)
        if not getattr(module, "stays_unquantized", False)
    }


class Selection:
    """`chosen` are the paths that count, `skipped` those that must not be patched.

    `measurements` is None in a run that needs none. `zeroed` are layers whose weights are all zero, and have no scale.
    `in_graphs` is whether Gaudi runs the layers in lazy mode or compiled, and not in plain eager mode.
    """

    def __init__(
        self,
        model: nn.Module,
        config: QuantConfig,
        settings: dict[str, Any],
        on_gaudi: bool,
        measurements: Measurements | None = None,
        zeroed: frozenset[str] = frozenset(),
        in_graphs: bool = True,
    ) -> None:
        self._config, self._settings, self._on_gaudi = config, settings, on_gaudi
        self._given, self._zeroed, self._in_graphs = measurements, zeroed, in_graphs
        self.chosen: list[str] = []
        self.skipped: list[str] = []
        self.measurements: Measurements = {}  # of the chosen modules, as Neural Compressor needs them
        self.blocks: list[experts.FusedBlock | experts.GatheredBlock] = []  # to connect once they are patched
        self._left_out: dict[str, Counter[str]] = {}
        self._unfused_by = next((key for key in ("dynamic_quantization", "use_qdq") if settings.get(key)), None)
        self._runs_every_expert = False
        self._gathers = not config.measures and not settings.get(
            "use_qdq"
        )  # observers and qdq need their layers called

        modules, dense = dict(model.named_modules()), dense_linears(model)
        for path, module in modules.items():
            if isinstance(module, MoeBlock):
                self._choose_experts(path, module)
            elif path in dense or isinstance(module, Matmul | KVCache | ModuleFusedSDPA):
                self._choose(path, module)
            elif getattr(module, "stays_unquantized", False):
                self.skipped.append(path)
        self._report(list(modules))

    def _choose(self, path: str, module: Any) -> None:
        is_linear = isinstance(module, nn.Linear)
        if not self._config.selects(path, type(module).__name__) or not (is_linear or self._on_gaudi):
            self.skipped.append(path)
        elif obstacle := self._obstacle(path, module):
            self.skipped.append(path)
            self._left_out.setdefault(obstacle, Counter())[path.rpartition(".")[2]] += 1
        else:
            self.chosen.append(path)
            if self._given is not None:
                self.measurements[path] = self._given[path]
            if is_linear and type(module).__module__.startswith("transformers."):
                module.__class__ = nn.Linear  # the same arithmetic, under the one name that is known everywhere
            if isinstance(module, ModuleFusedSDPA):
                vars(module)["_hpu_kernel_fsdpa"] = SimpleNamespace(apply=module.forward)  # for use_qdq

    def _obstacle(self, path: str, module: nn.Module) -> str | None:
        settings = self._settings
        if self._config.measures:
            return None
        if isinstance(module, KVCache) and (settings.get("use_qdq") or settings.get("fp8_config") == "E5M2"):
            return "since Neural Compressor's FP8 cache works with neither use_qdq nor E5M2"
        if isinstance(module, KVCache | ModuleFusedSDPA) and settings.get("dynamic_quantization"):
            return "since Neural Compressor has no dynamic form of them"
        if path in self._zeroed:
            return "since zeros give no scale"
        if self._given is None:
            return None
        inputs, outputs = next(needs for kind, needs in NEEDS.items() if isinstance(module, kind))
        maxima = self._given.get(path)
        if maxima is None or len(maxima.inputs) != inputs or len(maxima.outputs) < outputs:
            return UNMEASURED
        return None if all(maxima.inputs + maxima.outputs[:outputs]) else "since zeros give no scale"

    def _choose_experts(self, path: str, block: MoeBlock) -> None:
        config, own = self._config, list(block.experts_range)
        linears = functools.partial(experts.linears, path, names=block.mixture.expert_layers)
        wanted = [
            index
            for index in ([] if config.lists("blocklist", path, experts.BLOCK_CLASS) else range(block.num_experts))
            if all(config.selects(name, "Linear") and name not in self._zeroed for name in linears(index))
        ]
        chosen = [index for index in own if index in wanted]
        largest_input = 1.0  # which is what a scale that needs no measurement is made for
        if self._given is not None:
            reached = experts.reached(path, block.num_experts, self._given)
            if unreached := len(set(wanted) - reached.keys()):
                cause = "since measuring never reached them (measure on more text)"
                self._left_out.setdefault(cause, Counter())["expert"] += unreached
            chosen = [index for index in chosen if index in reached]
            self.measurements |= experts.as_measurements(path, block.num_experts, {i: reached[i] for i in chosen})
            largest_input = min((reached[index][0] for index in chosen), default=largest_input)

        patched = chosen
        if chosen and self._fuses(block):
            patched = own if config.measures else chosen  # the measuring op takes all of a rank's experts
            self.blocks.append(experts.FusedBlock(block, patched, None if config.measures else largest_input))
            self.chosen.append(path)
        elif self._on_gaudi:
            self._runs_every_expert = self._runs_every_expert or bool(chosen)
            if self._gathers:
                self.blocks.append(experts.GatheredBlock(block, chosen))
        self.chosen += [name for index in chosen for name in linears(index)]
        self.skipped += [name for index in own if index not in patched for name in linears(index)]
        self.skipped += [f"{path}.{name}" for name in experts.ROUTERS]

    def _fuses(self, block: MoeBlock) -> bool:
        mixture = block.mixture
        is_plain = mixture.gated and block.activation in FUSED_ACTIVATIONS and not (mixture.clamp or mixture.biased)
        # In plain eager mode the bridge ignores which ids the op was given, and never undoes an expert's inner scale.
        # Neither matters to measuring a whole block.
        measures_whole_block = self._config.measures and len(block.experts_range) == block.num_experts
        return self._on_gaudi and not self._unfused_by and is_plain and (self._in_graphs or measures_whole_block)

    def _report(self, paths: list[str]) -> None:
        slow = "every expert runs on every token" + (" of a large step" if self._gathers else "") + ", which is slow"
        if self._runs_every_expert and not self._in_graphs:
            logger.warning("Without graphs, %s. Add --use_hpu_graphs.", slow)
        elif self._runs_every_expert and not self._unfused_by:
            logger.warning("Neural Compressor's fused op lacks these experts' activation or biases, so %s.", slow)
        elif self._runs_every_expert:
            cure = "Static scales, as in maxabs_quant, run only the chosen experts."
            logger.warning("With %s, %s. %s", self._unfused_by, slow, cure)
        for cause, counts in self._left_out.items():
            names = ", ".join(f"{name} x{count}" for name, count in counts.items())
            logger.warning("These stay in high precision, %s: %s.", cause, names)
        for pattern in self._config.settings["allowlist"]["names"] + self._config.settings["blocklist"]["names"]:
            if not any(re.search(pattern, path) for path in (*paths, *ATTENTION_PARTS)):
                logger.warning("The FP8 config %s lists %r, which matches no module.", self._config.origin, pattern)
