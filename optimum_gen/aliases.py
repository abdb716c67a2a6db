"""Released import paths whose modules have moved. Each gives the very module of the new path."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "adapters": "loading.adapters",
    "checkpoint": "loading.checkpoint",
    "config_fields": "model.config_fields",
    "decoder": "model.decoder",
    "direct_call": "model.direct_call",
    "engine.beam": "decoding.beam",
    "engine.detokenizer": "text.detokenizer",
    "engine.drafter": "decoding.drafter",
    "engine.noise": "decoding.noise",
    "engine.params": "params",
    "engine.picker": "decoding.picker",
    "engine.sampling": "decoding.sampling",
    "engine.speculation": "decoding.speculation",
    "engine.stopping": "text.stopping",
    "family": "model.family",
    "folders": "files.folders",
    "layers.kv_cache": "cache.pool",
    "model_files": "loading.files",
    "prompts": "engine.reader",
    "registry": "model.registry",
    "server.spelling": "text.spelling",
    "source": "loading.source",
    "startup": "loading.startup",
}
PREFIX = "optimum_gen."


class Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(PREFIX) and name.removeprefix(PREFIX) in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PREFIX + MOVED[module.__name__.removeprefix(PREFIX)])
