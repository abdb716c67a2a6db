"""The two kinds of FP8 run. Each refuses what it can before the weights load, and then patches the model."""

from __future__ import annotations

import atexit
import inspect
import logging
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError, first_line
from optimum_gen.files.folders import require_writable
from optimum_gen.fp8 import provenance, saving, store
from optimum_gen.fp8.adapt import compressor_settings
from optimum_gen.fp8.attention import with_products
from optimum_gen.fp8.compressor import Compressor
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.fp8.layerwise import ROUNDING, Feeder
from optimum_gen.fp8.measurements import Measurements, largest_over, merge
from optimum_gen.fp8.patching import choose_scale_patching
from optimum_gen.fp8.selection import Selection
from optimum_gen.loading.build import patched_skeleton
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.formats import stored_format, weight_format
from optimum_gen.loading.formats.fp8 import Fp8
from optimum_gen.loading.waiting import Waiting
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group, on_first_rank

if TYPE_CHECKING:
    from optimum_gen.loading.source import Source

logger = logging.getLogger(__name__)

MEMORY_REMEDY = "Use --bf16, a shorter blocklist, or more cards with gaudi_spawn.py."


def start_run(config: QuantConfig, source: Source, device: Device, group: Group) -> Run:
    if source.family is None:
        raise InputError(
            f"FP8 needs a built-in family, and {source.model_type!r} has none. "
            "Unset QUANT_CONFIG and leave out --quant_config, or add the family."
        )
    if (form := weight_format(source.config, device.options.quantize)) and form.name != Fp8.name:
        raise InputError(
            f"QUANT_CONFIG needs plain weights or quant_method fp8, and these are {form.name}. "
            "Unset it and leave out --quant_config, or use the original weights."
        )
    if source.adapter_over_quantized is not None:
        raise InputError("QUANT_CONFIG cannot take --peft_model over FP8 weights. Use the original checkpoint.")
    return MeasuringRun(config, device, group) if config.measures else QuantizingRun(config, source, device, group)


class Run:
    def __init__(self, config: QuantConfig, device: Device, group: Group) -> None:
        self.config, self.device, self.group, self.measures = config, device, group, config.measures
        self.chosen: list[str] = []  # this rank's modules that are measured or quantized
        self._settings = compressor_settings(config, device.name, device.options.precision)
        device.before_fp8()
        self._compressor = Compressor(device.name, self._settings)
        try:
            self._compressor.try_settings()
        except (ValueError, KeyError, TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            raise InputError(
                f"Neural Compressor rejects the FP8 config {config.origin}: {first_line(error)}"
            ) from error

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The last chance to refuse before the weights load."""

    def apply(self, model: nn.Module, linears: Mapping[str, Waiting], checkpoint: Checkpoint) -> None:
        """Patch the model, whose `linears` are loaded only in a run that measures. Allocate its cache afterwards."""
        self._patch(model)

    def _patch(
        self, model: nn.Module, measurements: Measurements | None = None, zeroed: frozenset[str] = frozenset()
    ) -> None:
        with self.device.explaining_memory("preparing for FP8", MEMORY_REMEDY):
            on_gaudi = self.device.name == "hpu"
            in_graphs = self.device.compiles or getattr(self.device, "is_lazy", False)
            selection = Selection(model, self.config, self._settings, on_gaudi, measurements, zeroed, in_graphs)
            if not any(self.group.gather(bool(selection.chosen))):
                raise InputError(f"The FP8 config {self.config.origin} leaves no module of this model to work on.")
            self._compressor.patch(model, selection.skipped, selection.measurements)
        with self.device.explaining_memory("preparing for FP8", MEMORY_REMEDY):
            for block in selection.blocks:
                block.connect(self.device)
        self.device.agree_on_operators(self.group)
        if self.device.compiles:
            _unbind_methods(model, selection.blocks)
        self.chosen = selection.chosen
        self.device.after_fp8(model)
        logger.info("FP8: %s %d modules.", "measuring" if self.measures else "quantized", len(self.chosen))

    def save(self) -> None:
        """Write the measurements so far, if this run takes any. Every rank calls it."""


class QuantizingRun(Run):
    def __init__(self, config: QuantConfig, source: Source, device: Device, group: Group) -> None:
        assert source.family is not None
        self._source, self._was_rounded = source, stored_format(source.config) is not None
        if device.options.save_quantized_model_with_inc:
            saving.check_savable(config, source, group.size, device.options.saved_model_path)
        self._measurements: Measurements | None = None
        if config.needs_measurements:
            stored = on_first_rank(group, lambda: store.load(config))
            model = (source.config, source.family, source.architecture)
            skeleton, _ = patched_skeleton(*model, device.kernels, Group(), Options(use_hpu_graphs=False))
            self._measurements = provenance.under_own_names(stored, skeleton, source.family)
            provenance.check_names(self._measurements, skeleton, config)
        if device.name == "hpu":
            choose_scale_patching(config, getattr(device, "is_lazy", False), source.architecture.mixture is not None)
        super().__init__(config, device, group)

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        if (measurements := self._measurements) is not None and not self._was_rounded:
            sample = on_first_rank(self.group, lambda: provenance.sample_checkpoint(measurements, checkpoint))
            provenance.check_weights(measurements, sample, self.config)

    def apply(self, model: nn.Module, linears: Mapping[str, Waiting], checkpoint: Checkpoint) -> None:
        measured, own = self._measurements, provenance.largest_weights(model)
        # A rank's slice need not hold the largest weight.
        restored = (measured or {}) if self._was_rounded and self.group.size == 1 else {}
        feeder = Feeder(linears, self.device, {path: each.weight for path, each in restored.items() if each.weight})
        self._patch(model, measured and with_products(measured, model, self.config), feeder.zeroed())
        if measured is not None:
            largest = largest_over(self.group.gather(own | feeder.largest))
            tolerance = provenance.TOLERANCE + (ROUNDING if self._was_rounded else 0)
            provenance.check_weights(measured, largest, self.config, tolerance)
        if self.device.options.save_quantized_model_with_inc:
            # The measuring run may have had another dtype.
            exact = measured and {
                path: replace(each, weight=feeder.largest.get(path)) for path, each in measured.items()
            }
            settings = self.config.settings | {"hp_dtype": self._settings["hp_dtype"]}
            folder = Path(self.device.options.saved_model_path)
            saving.save_model(model, self._source, checkpoint, linears, settings, exact, folder)
            logger.info("Saved the FP8 model in %s.", folder)


class MeasuringRun(Run):
    def __init__(self, config: QuantConfig, device: Device, group: Group) -> None:
        self._stem = config.stem.absolute()  # the working directory may change before the end
        on_first_rank(group, lambda: require_writable(self._stem))
        super().__init__(config, device, group)

    def apply(self, model: nn.Module, linears: Mapping[str, Waiting], checkpoint: Checkpoint) -> None:
        super().apply(model, linears, checkpoint)
        self._observers = _Observers(self._compressor, model, self.chosen)
        rescue = weakref.finalize(self, self._observers.rescue, self._stem, self._place(self.group.rank))
        atexit.register(rescue)  # now, so that it runs before the device's own exit handlers

    def save(self) -> None:
        try:
            own, fault = self._observers.read(), None
        except (OSError, ValueError) as error:
            own, fault = {}, first_line(error)
        measured, chosen, faults = zip(*self.group.gather((own, self.chosen, fault)), strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                raise InputError(f"Rank {rank} has no usable measurements ({fault}). Earlier ones were left in place.")
        if not any(map(_has_seen_text, measured)):
            logger.warning("No text has been run, so no measurements were written.")
            return
        places = {self._place(rank): each for rank, each in enumerate(measured)}
        if not self.config.settings.get("seperate_measure_files", True):
            places = {None: merge(measured)}
        modules = list(dict.fromkeys(path for paths in chosen for path in paths))
        on_first_rank(self.group, lambda: store.save(self._stem, places, modules))
        self._observers.saved = own
        logger.info("Wrote the measurements of %d rank(s) to %s*", self.group.size, self.config.stem)

    def _place(self, rank: int) -> store.Place:
        return (rank, self.group.size) if self.group.size > 1 or "LOCAL_RANK" in os.environ else None


class _Observers:
    """One rank's running maxima. Apart from the run, so that they can outlive it by a moment."""

    def __init__(self, compressor: Compressor, model: nn.Module, chosen: list[str]) -> None:
        self._compressor, self._model, self._chosen = compressor, model, chosen
        self.saved: Measurements = {}

    def read(self) -> Measurements:
        measured = self._compressor.measured(self._model)
        return {path: measured[path] for path in self._chosen if path in measured}

    def rescue(self, stem: Path, place: store.Place) -> None:
        """Keep what was never saved. The run may have been cut short, so it goes beside the earlier files."""
        folder = stem.parent / store.UNSAVED_FOLDER
        try:
            if (own := self.read()) == self.saved or not _has_seen_text(own):
                return
            store.save_aside(stem, place, own, self._chosen)
        except (OSError, ValueError, RuntimeError) as error:
            logger.warning("This run ended without saving its measurements, and they are lost: %s", first_line(error))
            return
        if place is None or place[0] == 0:
            logger.warning(
                "This run ended before save_measurements(). What it measured is in %s. If that covers your text, "
                "move those files up a folder to use them.",
                folder,
            )


def _unbind_methods(model: nn.Module, blocks: Iterable[object]) -> None:
    """Patching leaves bound methods in attributes. torch 2.7 breaks its graph in those, but not in a partial."""
    originals = [vars(module)["orig_mod"] for module in model.modules() if "orig_mod" in vars(module)]
    for attributes in map(vars, [*originals, *blocks]):
        for name, value in attributes.items():
            if inspect.ismethod(value):
                attributes[name] = partial(value.__func__, value.__self__)


def _has_seen_text(measurements: Measurements) -> bool:
    return any(any(maxima.inputs) for maxima in measurements.values())
