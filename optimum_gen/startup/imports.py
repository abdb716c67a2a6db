"""Imports torch and transformers, which is most of the time that a small model takes to start."""

import contextlib
import importlib
import shutil
import sys
from collections.abc import Iterable, Iterator

from optimum_gen.devices import find_device, names_gaudi
from optimum_gen.devices.cpu.build import building_meanwhile
from optimum_gen.engine import collector
from optimum_gen.options import Options

MODEL_CODE = "transformers.modeling_utils"  # every model's module imports it
# transformers imports these wherever they are installed: for the losses of object detectors, for tuning its own
# assisted generation, and for a kind of quantized checkpoint that is refused here.
UNUSED_EXTRAS = ("scipy", "sklearn", "torchao")


def import_libraries(options: Options, uses_fp8: bool, owns_process: bool) -> None:
    """Import them without garbage collections, and compile the CPU kernels meanwhile if this is their first use.

    `owns_process` says that no code but ours will use transformers here, so it need not load its extras.
    """
    if MODEL_CODE in sys.modules:
        return
    on_gaudi = names_gaudi(options.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(collector.importing(owns_process))
        if options.wants_graphs and not (on_gaudi or uses_fp8) and _expects_cpu(options.device):
            stack.enter_context(building_meanwhile())
        find_device(options)  # which prepares for importing torch
        # Intel's libraries use transformers too. And once it has seen an extra, it must be able to import it.
        if owns_process and not (on_gaudi or uses_fp8) and "transformers" not in sys.modules:
            stack.enter_context(_hidden(UNUSED_EXTRAS))
        importlib.import_module(MODEL_CODE)


def _expects_cpu(device: str | None) -> bool:
    """A guess, since only torch can say whether there is a GPU."""
    return device == "cpu" or (device is None and shutil.which("nvidia-smi") is None)


@contextlib.contextmanager
def _hidden(packages: Iterable[str]) -> Iterator[None]:
    """Within the block these packages seem not to be installed, unless they have been imported already."""
    names = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]  # None is Python's mark for that
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
