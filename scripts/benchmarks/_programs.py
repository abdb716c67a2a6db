"""Which runners there are, and how each is started and gets its model."""

import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._models import KEPT, ROOT, checkpoint, kept_folder
from ._timing import PLAIN
from .runners import IS_HELD_TO_AVX2, has_bfloat16_products

PEERS_PYTHON = KEPT / "peers" / "bin" / "python"
NO_TELEMETRY = dict.fromkeys(
    ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "1"
)
# Our saved integer weights are made again when one of these changes.
ROUNDING_SOURCES = ("loading/rounding.py", "loading/recipe.py", "loading/formats/integers.py")
MAX_FLOAT32_BYTES = 4e9  # of an ONNX model that is timed and kept


@dataclass(frozen=True)
class Program:
    """A module of `runners`, with its settings."""

    module: str
    settings: dict[str, Any] = field(default_factory=dict)
    python: Path = Path(sys.executable)
    checkout: Path = ROOT

    def obstacle(self, model: str, size: str) -> str | None:
        """Why it cannot take part, if it cannot."""
        if not self.python.exists() or (self.module == "llama_cpp" and not importlib.util.find_spec("llama_cpp")):
            return "`make benchmark` installs it"
        if self.module == "plain_transformers" and size != "bf16":
            return "it has no integer weights"
        if self.module == "onnx_runtime" and IS_HELD_TO_AVX2:
            return "it cannot be held to AVX2"
        if self.module == "onnx_runtime" and size == "bf16" and _is_too_large_in_float32(model):
            return "this model is too large in float32"
        return None

    def exported(self, model: str, size: str) -> Path:
        """The model in this runner's format. It is exported on first use."""
        is_native = self.module in ("ours", "plain_transformers")
        if is_native and size == "bf16":
            return checkpoint(model)
        if self.module == "llama_cpp" and size == "bf16" and not has_bfloat16_products():
            size = "fp16"  # which it multiplies faster there
        return self._export(model, size, is_native)

    def _export(self, model: str, size: str, is_native: bool) -> Path:
        def write(folder: Path) -> None:
            source = checkpoint(model) if is_native or size == "bf16" else self._export(model, "bf16", is_native)
            print(f"Exporting {model} in {size} for {self.module}", file=sys.stderr)
            subprocess.run(self._command("export", folder, source, size), env=self._environment(), check=True)

        return kept_folder(model, f"{self.module}-{size}", write, _rounding_version() if is_native else "")

    def drop_intermediate(self, model: str) -> None:
        """Frees the disk of a float32 export that served only to make integer ones."""
        if self.module == "onnx_runtime" and _is_too_large_in_float32(model):
            shutil.rmtree(KEPT / Path(model).name / f"{self.module}-bf16", ignore_errors=True)

    @contextlib.contextmanager
    def running(self, model: str, size: str) -> Iterator["Worker"]:
        command = self._command("serve", self.exported(model, size), json.dumps(self.settings))
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=self._environment(), stdin=pipe, stdout=pipe, text=True) as process:
            try:
                yield Worker(process, self.module)
            finally:
                process.kill()

    def _command(self, action: str, *arguments: object) -> list[str]:
        return [str(self.python), "-m", "benchmarks.runners.worker", action, self.module, *map(str, arguments)]

    def _environment(self) -> dict[str, str]:
        # The working folder must not come first, since it may be another checkout.
        paths = {"PYTHONPATH": f"{self.checkout.resolve()}:{ROOT / 'scripts'}", "PYTHONSAFEPATH": "1"}
        held = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"} if IS_HELD_TO_AVX2 else {}
        return os.environ | NO_TELEMETRY | paths | held


class Worker:
    """A runner in its own process."""

    def __init__(self, process: "subprocess.Popen[str]", name: str) -> None:
        self._process, self._name = process, name

    def send(self, method: str, *arguments: object) -> None:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def receive(self) -> tuple[Any, float]:
        """What the call returned, and its seconds."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"The runner {self._name} failed.")
        value, seconds = json.loads(line)
        return value, seconds

    def call(self, method: str, *arguments: object) -> tuple[Any, float]:
        self.send(method, *arguments)
        return self.receive()


OURS = "optimum_gen"
PROGRAMS = {
    OURS: Program("ours", PLAIN),
    "llama.cpp": Program("llama_cpp"),
    "OpenVINO": Program("openvino", python=PEERS_PYTHON),
    "ONNX-Runtime": Program("onnx_runtime", python=PEERS_PYTHON),
    "transformers": Program("plain_transformers"),
    "defaults": Program("ours", {"device": "cpu"}),
}


def _is_too_large_in_float32(model: str) -> bool:
    return 2 * sum(file.stat().st_size for file in checkpoint(model).glob("*.safetensors")) > MAX_FLOAT32_BYTES


def _rounding_version() -> str:
    return hashlib.sha256(b"".join((ROOT / "optimum_gen" / name).read_bytes() for name in ROUNDING_SOURCES)).hexdigest()
