"""The entry point that `import torch` calls."""

import importlib
import os

from gaudi_standin import environment


def autoload():
    override = os.environ.get("PT_HPU_AUTOLOAD")
    if override == "1" or (override is None and not environment.lazy_mode()):
        importlib.import_module("habana_frameworks.torch")
