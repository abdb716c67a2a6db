"""Every package's files against that package's dequantized model, on the ranks and the device of this process."""

import importlib.util
import json
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from optimum_gen.loading.source import Source
from support.checker import TOLERANCE, check_generator
from support.plain import Generator

FOLDER, RANKS = Path(os.environ["WRITTEN"]), int(os.environ.get("WORLD_SIZE", 1))
ON_GAUDI = importlib.util.find_spec("habana_frameworks") is not None
CALLS = (((7, 9), 3),)

if RANKS > 1:
    if ON_GAUDI:
        import habana_frameworks.torch.distributed.hccl  # noqa: F401
    dist.init_process_group(
        "hccl" if ON_GAUDI else "gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=RANKS
    )


def check(name, reference, **options):
    generator = Generator.from_pretrained(FOLDER / name, batch_size=2, max_length=16, **options)
    assert generator.group.size == RANKS
    check_generator(generator, reference, CALLS)
    held = sum(each.nbytes for each in (*generator.model.parameters(), *generator.model.buffers()))
    packed, plain = (next((FOLDER / name / sub).glob("*.safetensors")).stat().st_size for sub in ("", "plain"))
    assert held < (packed + plain) / 2, "it did not stay quantized"
    return generator


def on_cpu(name):
    reference = AutoModelForCausalLM.from_pretrained(FOLDER / name / "plain", attn_implementation="eager")
    for is_tuned in {1: (False, True), 2: (False,), 3: (True,)}[RANKS]:
        generator = check(name, reference, device="cpu", use_hpu_graphs=is_tuned, parallel_strategy="tp")
        assert generator.device.is_tuned == is_tuned
    if RANKS > 1 and generator.engine.decoder.architecture.mixture:
        check(name, reference, device="cpu", use_hpu_graphs=not is_tuned, parallel_strategy="ep")
    if RANKS == 1:  # the model that --verify compares with
        own, tokens = Source.from_pretrained(str(FOLDER / name)).load_plain_model(), torch.arange(3, 12)[None]
        torch.testing.assert_close(own(tokens).logits, reference(tokens).logits, atol=TOLERANCE, rtol=0)


def on_gaudi(name):
    from gaudi_standin import stats

    reference = AutoModelForCausalLM.from_pretrained(FOLDER / name / "plain", attn_implementation="eager")
    options = {"device": "hpu", "dtype": "float32", "use_hpu_graphs": True}
    with stats.counting() as added:
        generator = check(name, reference, **options, parallel_strategy="tp")
        if RANKS > 1 and generator.engine.decoder.architecture.mixture:
            generator = check(name, reference, **options, parallel_strategy="ep")
    assert added["replays"] > 0 == added["cpu_fallbacks"], added
    with stats.counting() as added:
        check_generator(generator, reference, CALLS)
    assert added["graphs"] == 0, added


for each in json.loads(os.environ["NAMES"]):
    globals()[f"case_{each}"] = partial(on_gaudi if ON_GAUDI else on_cpu, each)
