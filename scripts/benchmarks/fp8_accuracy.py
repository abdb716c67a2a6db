"""What FP8 costs on text that was neither measured nor used for any choice.

The text is Python's own reference prose, cut into windows. `optimum-gen calibrate` gets some that are spread evenly
over it. Others between them are scored: in high precision, with the config that it chose, and with all in FP8.

Without `habana_frameworks` this is the CPU emulation: only linear layers in FP8. With it, on a card or
with PYTHONPATH=tests/gaudi_standin, attention and the KV cache are in FP8 too; the keys name which.
Other methods can be named on the command line, each with a blocklist after commas: `maxabs_hw maxabs_hw,lm_head`.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from optimum_gen import Generator
from optimum_gen.cli import calibrate, comparing
from optimum_gen.devices import names_gaudi
from optimum_gen.diagnostics.prose import reference_prose
from optimum_gen.fp8.comparison import Outcome
from optimum_gen.fp8.config import CHOSEN_CONFIG

WINDOW = 256
GIVEN_WINDOWS = 5  # of which `calibrate` measures four
SCORED_WINDOWS = 10
METHODS = ("maxabs_hw",)


def windows(model: str) -> tuple[list[str], list[list[int]]]:
    """The texts for `calibrate`, and the ones to score."""
    tokenizer, count = AutoTokenizer.from_pretrained(model), GIVEN_WINDOWS + SCORED_WINDOWS
    tokens = tokenizer.encode(reference_prose(), verbose=False)
    stride = len(tokens) // count
    spread = [tokens[start : start + WINDOW] for start in range(stride // 2, len(tokens), stride)][:count]
    given = spread[:: count // GIVEN_WINDOWS]
    return [str(tokenizer.decode(each)) for each in given], [each for each in spread if each not in given]


def measure(model: str, methods: tuple[str, ...] = METHODS) -> dict[str, float]:
    device, dtype = "hpu" if names_gaudi(None) else "cpu", "bfloat16"
    where = "CPU emulation" if device == "cpu" else "stand-in" if "gaudi_standin" in sys.modules else "Gaudi"
    model = os.path.abspath(model) if os.path.isdir(model) else model
    given, scored = windows(model)

    def outcome(quant_config: str) -> Outcome:
        comparing.free_last_model()
        generator = Generator.from_pretrained(
            model,
            device=device,
            dtype=dtype,
            quant_config=quant_config,
            use_flash_attention=False,
            use_hpu_graphs=False,
        )
        assert generator.engine.decoder is not None
        return Outcome.of(generator.engine.decoder, comparing.score(generator, scored, "Scoring"))

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        afterwards.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        Path("texts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in given))
        with contextlib.redirect_stdout(sys.stderr):
            flags = ["--device", device, "--dtype", dtype, "--no-use_hpu_graphs", "--quant_config", ""]
            calibrate.main([model, "--prompt_file", "texts.jsonl", *flags])
        configs = {"calibrate's choice": f"hqt_output/{CHOSEN_CONFIG}"}
        for method in methods:
            name, *blocked = method.split(",")
            configs[method] = f"{len(configs)}.json"
            settings = {"mode": "QUANTIZE", "scale_method": name, "blocklist": {"names": blocked}}
            Path(configs[method]).write_text(json.dumps(settings))
        plain = outcome("")
        results = {f"{where}, {dtype} perplexity": plain.perplexity}
        for name, file in configs.items():
            quantized = outcome(file)
            results[f"{where}, {name}: perplexity change (%)"] = 100 * (quantized.perplexity / plain.perplexity - 1)
            results[f"{where}, {name}: top-1 agreement (%)"] = 100 * plain.agreement(quantized)
            results[f"{where}, {name}: weights (% of the original's)"] = 100 * quantized.weights / plain.weights
    return results


if __name__ == "__main__":
    print(json.dumps(measure("HuggingFaceTB/SmolLM2-135M-Instruct", tuple(sys.argv[1:]) or METHODS), indent=2))
