"""Finds, reads and checks a QUANT_CONFIG file. It does not import torch."""

import difflib
import json
import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from optimum_gen.devices import names_gaudi
from optimum_gen.errors import InputError
from optimum_gen.files.text import read_text
from optimum_gen.options import Options

logger = logging.getLogger(__name__)

DEFAULT_PREFIX = "./hqt_output/measure"
SAVED_CONFIG = "saved_fp8_config.json"  # in a saved model's folder, where its measurements are too
CHOSEN_CONFIG = "calibrated.json"  # beside the measurements
FIXED_SCALES = ("unit_scale", "hw_aligned_single_scale")
SCALE_METHODS = (
    *FIXED_SCALES,
    "maxabs_hw",
    "maxabs_pow2",
    "maxabs_arbitrary",
    "maxabs_hw_opt_weight",
    "maxabs_pow2_opt_weight",
    "act_maxabs_hw_weights_pcs_maxabs_pow2",
    "act_maxabs_hw_weights_pcs_opt_pow2",
    "act_maxabs_pow2_weights_pcs_maxabs_pow2",
    "act_maxabs_pow2_weights_pcs_opt_pow2",
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw",
    "maxabs_pcs_pow2",
)
CHOICES = {
    "mode": ("MEASURE", "QUANTIZE"),
    "observer": ("maxabs", "maxabs_per_channel"),
    "scale_method": SCALE_METHODS,
    "scale_format": ("scalar", "const"),
    "fp8_config": ("E4M3", "E5M2"),
    "hp_dtype": ("BF16", "FP32", "FP16"),
    "measure_exclude": ("NONE", "INPUT", "OUTPUT", "PARAMS", "ALL"),
    "device_for_scales": ("GAUDI2", "GAUDI3"),
}
SWITCHES = ("dynamic_quantization", "fake_quant", "ignore_modules_wo_measures", "seperate_measure_files", "use_qdq")
LISTS = {"allowlist": "allowlist", "whitelist": "allowlist", "blocklist": "blocklist", "blacklist": "blocklist"}
# Neural Compressor ignores the first two. Here scales are never cached, and a model is measured where it runs.
NEEDLESS = ("method", "quantize_weight", "recalc_scales", "measure_on_hpu")
NOT_APPLIED = ("calibration_sample_interval", "mod_dict", "row_parallel_linear_allreduce_quantization")
KEYS = (*CHOICES, *SWITCHES, *LISTS, *NEEDLESS, *NOT_APPLIED, "dump_stats_path", "scale_params")


@dataclass(frozen=True)
class QuantConfig:
    """`settings` has the file's keys that act, each with its value in one spelling."""

    origin: str
    settings: dict[str, Any]

    @property
    def measures(self) -> bool:
        return bool(self.settings["mode"] == "MEASURE")

    @property
    def stem(self) -> Path:
        """What the names of the measurement files begin with."""
        return Path(f"{self.settings['dump_stats_path']}_hooks_{self.settings.get('observer', 'maxabs')}")

    @property
    def needs_measurements(self) -> bool:
        return not self.settings.get("dynamic_quantization") and not _is_fixed(self.settings["scale_method"])

    def selects(self, path: str, class_name: str) -> bool:
        """Whether the allowlist and the blocklist let this module be measured or quantized."""
        is_allowed = self.lists("allowlist", path, class_name) or not any(self.settings["allowlist"].values())
        return is_allowed and not self.lists("blocklist", path, class_name)

    def lists(self, list_name: str, path: str, class_name: str) -> bool:
        listed = self.settings[list_name]
        return class_name in listed["types"] or any(re.search(pattern, path) for pattern in listed["names"])


def named_config(options: Options) -> str:
    """The file or name that a run is given; empty without FP8. An empty `quant_config` overrules the variable."""
    given = os.environ.get("QUANT_CONFIG", "") if options.quant_config is None else options.quant_config
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"quant_config must be a path or a name; got {type(given).__name__}.")
    return os.fspath(given).strip()


def saved_config(options: Options, model: Any, subfolder: str) -> str:
    """The config that a model in a folder was saved with, which applies by itself on Gaudi."""
    if options.quant_config is not None or not isinstance(model, str) or not names_gaudi(options.device):
        return ""
    file = os.path.join(model, subfolder, SAVED_CONFIG)
    return file if os.path.isfile(file) else ""


def read_config(given: str) -> QuantConfig:
    """`given` is a path, or the name of a built-in config."""
    text = _config_text(given)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The FP8 config {given} is not valid JSON: {error}.") from error
    if not isinstance(stored, dict):
        raise InputError(f'The FP8 config {given} must hold one JSON object, such as {{"mode": "MEASURE"}}.')
    try:
        settings = _checked(stored, given)
    except InputError as error:
        raise InputError(f"In the FP8 config {given}, {error}") from None
    if Path(given).name == SAVED_CONFIG:  # the folder may have moved
        settings["dump_stats_path"] = str(Path(os.path.expanduser(given)).parent / settings["dump_stats_path"])
    return QuantConfig(given, settings)


def _config_text(given: str) -> str:
    files = resources.files("optimum_gen.quantization_config").iterdir()
    built_in = {file.name.removesuffix(".json"): file for file in files if file.name.endswith(".json")}
    name = given.removesuffix(".json")
    if name in built_in and not os.path.isfile(given):
        return built_in[name].read_text("utf-8")
    path = os.path.expanduser(given)
    if not os.path.exists(path):
        raise InputError(
            f"The FP8 config {given} is neither a file nor a built-in name.{_suggest(Path(name).name, built_in)} "
            f"Set QUANT_CONFIG or --quant_config to a file, or to one of: {', '.join(sorted(built_in))}."
        )
    return read_text(path, name=f"the FP8 config {given}")


def _checked(stored: dict[str, Any], origin: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"dump_stats_path": DEFAULT_PREFIX, "scale_method": "maxabs_hw"}
    settings |= {name: {"types": [], "names": []} for name in LISTS.values()}
    for key, value in stored.items():
        if key not in KEYS:
            _check_unknown(key, KEYS, origin)
        elif value is None or key in NEEDLESS:
            continue
        elif key in NOT_APPLIED:
            if str(value).lower() not in ("0", "false", "{}"):
                logger.warning("The FP8 config %s sets %s, which has no effect here.", origin, key)
        elif key in LISTS:
            for field, entries in _module_list(key, value, origin).items():
                settings[LISTS[key]][field] += entries
        else:
            settings[key] = _value(key, value)
    if "mode" not in settings:
        raise InputError('"mode" is missing. Set it to "MEASURE" for the first run, and "QUANTIZE" afterwards.')
    return settings


def _value(key: str, value: Any) -> Any:
    if key in ("scale_method", "scale_params") and isinstance(value, dict):
        return value  # Neural Compressor judges these, in a trial before the model loads
    if key in SWITCHES:
        return _choice(key, value, ("true", "false")) == "true"
    if key in CHOICES:
        return _choice(key, value, CHOICES[key])
    if key == "dump_stats_path" and isinstance(value, str) and value.strip() and value.isprintable():
        return value
    wanted = f'a folder and a file prefix, such as "{DEFAULT_PREFIX}"' if key == "dump_stats_path" else "an object"
    raise InputError(f"{key} must be {wanted}; got {json.dumps(value)}.")


def _choice(key: str, value: Any, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if str(value).strip().lower() == choice.lower():
            return choice
    raise InputError(f"{key} is {json.dumps(value)}.{_suggest(str(value), choices)} Use one of: {', '.join(choices)}.")


def _module_list(key: str, value: Any, origin: str) -> dict[str, list[str]]:
    if not isinstance(value, dict):
        raise InputError(f'{key} must be an object, such as {{"names": ["lm_head"], "types": []}}.')
    for field in value.keys() - {"types", "names"}:
        _check_unknown(f"{key}.{field}", (f"{key}.types", f"{key}.names"), origin)
    lists = {}
    for field in ("types", "names"):
        entries = value.get(field) or []
        lists[field] = [entries] if isinstance(entries, str) else entries
        if not isinstance(lists[field], list) or not all(isinstance(entry, str) and entry for entry in lists[field]):
            raise InputError(f"{key}.{field} must be a list of strings, none of them empty.")
    for pattern in lists["names"]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"{key}.names has {pattern!r}, which is not a regular expression: {error}.") from error
    return lists


def _is_fixed(method: Any) -> bool:
    if not isinstance(method, dict):
        return method in FIXED_SCALES
    kinds = re.findall(r'"scale_value_type": "(\w+)"', json.dumps(method).lower())
    return set(kinds) == {"fixed_value"}


def _check_unknown(key: str, known: Collection[str], origin: str) -> None:
    """A misspelt key would quantize other modules, or with other scales, than its author meant."""
    if suggestion := _suggest(key, known):
        raise InputError(f"{key!r} is not a known key.{suggestion} Correct it, or remove it.")
    logger.warning("The FP8 config %s has an unknown key %r, which is ignored.", origin, key)


def _suggest(word: str, choices: Collection[str]) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
