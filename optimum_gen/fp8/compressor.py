"""Every call to Intel Neural Compressor.

It sees only a private folder. So it cannot unpickle a file that was not built here, reuse the scales that it cached
for another run, or move the user's measurements away at the start of a run that may never finish.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from optimum_gen.errors import InputError, first_line
from optimum_gen.extras import install_command
from optimum_gen.fp8 import measurements as formats
from optimum_gen.fp8.measurements import Maxima, Measurements

# Tables in which it keeps every module that it has seen, and with them the model's memory.
REGISTRIES = ("parent_child_mod_dict", "IMOD_DICT")
# Functions that remember RUNTIME_SCALE_PATCHING as it was for the process's first model.
CACHES = ("is_runtime_scale_patching", "set_runtime_state")


class Compressor:
    """Measures or quantizes models on one kind of device."""

    def __init__(self, device: str, settings: dict[str, Any]) -> None:
        self.device, self.settings = device, settings
        self._measurement_file = Path()
        with self._environment():
            self._api = _import_for(device)

    def try_settings(self) -> None:
        """Run on one small layer, so that whatever it would reject is known before a model is loaded."""
        layer = nn.Linear(8, 8, bias=False, device="meta")
        dtype = torch.float32 if self.settings["hp_dtype"] == "FP32" else torch.bfloat16
        layer.weight = nn.Parameter(torch.ones(8, 8, dtype=dtype).to(self.device))
        self.patch(nn.Sequential(layer), (), {"0": Maxima((1.0,), weight=1.0)})

    def patch(self, model: nn.Module, skipped: Collection[str], measurements: Measurements) -> None:
        """Replace the modules, but for the `skipped` paths, by ones that measure or ones that run in FP8."""
        with tempfile.TemporaryDirectory(prefix="optimum_gen_fp8_") as folder, self._environment():
            self._measurement_file = Path(folder, "measure_hooks_maxabs.json")
            config = self._config(Path(folder), skipped)
            try:
                if config.measure:
                    self._api.prepare(model, config)
                else:
                    self._measurement_file.with_suffix(".npz").write_bytes(formats.to_npz(measurements, None))
                    self._api.convert(model, config)
            finally:
                _forget_modules()
        model.requires_grad_(False)

    def measured(self, model: nn.Module) -> Measurements:
        """What the observers of the last model that was patched hold now. ValueError if that is not finite."""
        file = self._measurement_file
        file.parent.mkdir(mode=0o700)  # the folder exists only while it is needed, so a killed run leaves none
        try:
            with self._environment():
                self._api.finalize_calibration(model)
            return formats.from_json(file.read_bytes())  # it swallows write errors, which come to light here
        finally:
            shutil.rmtree(file.parent)

    def _config(self, folder: Path, skipped: Collection[str]) -> Any:
        names = [f"^({'|'.join(map(re.escape, skipped))})$"] if skipped else []
        private = {
            "dump_stats_path": str(folder / "measure"),
            "seperate_measure_files": False,  # sic
            "blocklist": {"names": names, "types": ["Conv2d", "Softmax"]},
        }
        (file := folder / "config.json").write_text(json.dumps(self.settings | private))
        return self._api.FP8Config.from_json_file(str(file))

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """Name the device, which it would otherwise guess, and keep its progress notes off every rank's console."""
        variables = {"INC_TARGET_DEVICE": self.device, "LOGLEVEL": os.environ.get("LOGLEVEL", "ERROR")}
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)


def _import_for(device: str) -> Any:
    warnings.filterwarnings("ignore", "To copy construct from a tensor", module="neural_compressor")
    try:
        from neural_compressor.torch import quantization
        from neural_compressor.torch.algorithms import fp8_quant  # noqa: F401 - it picks its device as it loads
        from neural_compressor.torch.utils.auto_accelerator import auto_detect_accelerator
    except ImportError as error:
        raise InputError(
            f"FP8 needs Intel Neural Compressor ({first_line(error)}). "
            f"Install it with `{install_command('fp8')}`, or unset QUANT_CONFIG."
        ) from error
    except AttributeError as error:
        raise InputError(
            f"This Neural Compressor does not load beside transformers {transformers.__version__} "
            f"({first_line(error)}). Keep the Gaudi image's own, and run `pip install 'transformers==4.55.*'`."
        ) from error
    except OSError as error:
        raise InputError(f"Neural Compressor cannot open its log ({error}). Point HABANA_LOGS at a folder.") from error
    if (chosen := auto_detect_accelerator().name()) != device:
        raise InputError(f"Neural Compressor was loaded for {chosen}, so FP8 on {device} needs a new process.")
    return quantization


def _forget_modules() -> None:
    # Found by name, since builds keep them in different modules.
    for name, module in list(sys.modules.items()):
        if name.startswith("neural_compressor.torch.algorithms.fp8_quant"):
            for registry in REGISTRIES:
                getattr(module, registry, {}).clear()
            for function in CACHES:
                getattr(getattr(module, function, None), "cache_clear", lambda: None)()
